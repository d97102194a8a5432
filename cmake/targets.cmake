# Headers sit beside their sources and are included as <weft/folder/name.h>, through links in the build tree.
set(WEFT_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${WEFT_INCLUDE_DIR}/weft)

# weft_library(<folder> SOURCES ... [PUBLIC ...] [PRIVATE ...]) defines the static library weft_<folder>.
function(weft_library folder)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${WEFT_INCLUDE_DIR}/weft/${folder} SYMBOLIC)
  add_library(weft_${folder} STATIC ${ARG_SOURCES})
  set_property(GLOBAL APPEND PROPERTY WEFT_LIBRARIES weft_${folder})
  target_compile_features(weft_${folder} PUBLIC cxx_std_20)
  target_include_directories(weft_${folder} PUBLIC $<BUILD_INTERFACE:${WEFT_INCLUDE_DIR}>)
  target_link_libraries(weft_${folder} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
