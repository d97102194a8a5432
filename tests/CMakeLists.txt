include(GoogleTest)

# weft_test(<name> SOURCES ... LIBRARIES ...) builds bin/<name>_test and registers its cases, which run in the
# repository's root.
function(weft_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR})
  # Tests spend their time in the library, and optimising them would double the time to build.
  target_compile_options(${name}_test PRIVATE -O0)
  # Parsing GoogleTest's headers is most of what is left.
  set_target_properties(${name}_test PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES TIMEOUT 600 LABELS ${name})
endfunction()

add_subdirectory(runtime)
add_subdirectory(kernels)
add_subdirectory(mesh)
add_subdirectory(dtensor)
add_subdirectory(ops)
add_subdirectory(parallel)
add_subdirectory(programs)
add_subdirectory(train)
add_subdirectory(models)
add_subdirectory(cli)
add_subdirectory(analysis)
add_subdirectory(fuzz)
add_subdirectory(gpu_check)
add_subdirectory(process)
add_subdirectory(rpc)
if(WEFT_HAS_CUDA AND WEFT_CUDA_HOST)
  add_subdirectory(nccl)
endif()

if(WEFT_INSTALL AND NOT WEFT_SANITIZE AND NOT WEFT_CUDA_HOST)
  add_test(NAME installed_copy_trains
           COMMAND ${CMAKE_COMMAND} -Dbuild=${PROJECT_BINARY_DIR} -Dgenerator=${CMAKE_GENERATOR}
                   -Dcompiler=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/outside/install_and_run.cmake)
  add_test(NAME build_names_missing_parts
           COMMAND ${CMAKE_COMMAND} -Dsource=${PROJECT_SOURCE_DIR} -Dwork=${PROJECT_BINARY_DIR}/missing-parts
                   -Dgenerator=${CMAKE_GENERATOR} -Dcompiler=${CMAKE_CXX_COMPILER}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/outside/missing_parts.cmake)
endif()
