# `cmake --install` and CPack: the command, the libraries, the public headers and a package for find_package(weft).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A library comes before those that it uses.
get_property(WEFT_LIBRARIES GLOBAL PROPERTY WEFT_LIBRARIES)
list(REVERSE WEFT_LIBRARIES)
install(TARGETS ${WEFT_LIBRARIES} ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/weft)

if(TARGET weft_cli)
  # NVIDIA's libraries often lie outside the loader's path.
  set_target_properties(weft_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS weft_cli)
  install(PROGRAMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weft-tokenize TYPE BIN)
endif()

install(CODE "set(source \"${PROJECT_SOURCE_DIR}\")\nset(includes \"${CMAKE_INSTALL_INCLUDEDIR}\")")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/install_headers.cmake)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/weft)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/weft)

install(FILES ${PROJECT_BINARY_DIR}/summary.txt DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/weft)

set(package ${PROJECT_BINARY_DIR}/package)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/weftConfig.cmake.in ${package}/weftConfig.cmake
  INSTALL_DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(${package}/weftConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${package}/ DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME weft-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
