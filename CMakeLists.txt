cmake_minimum_required(VERSION 3.22)
project(weft VERSION 0.1.0 DESCRIPTION "Trains transformers sharded over a device mesh" LANGUAGES CXX)

option(WEFT_CUDA "Build the CUDA back end where nvcc is found" ON)
option(WEFT_CUDA_HOST "Run the CUDA back end on the host, against the doubles in tests/cuda_host" OFF)
option(WEFT_ONEDNN "Run bf16 GEMMs on oneDNN where the CPU has AMX" ON)
option(WEFT_GLOO "Connect CPU ranks in separate processes with Gloo" ON)
option(WEFT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_PROGRAMS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_WERROR "Treat warnings as errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/toolchain.cmake)
include(cmake/targets.cmake)
include(cmake/cuda.cmake)

# Each folder depends only on those before it.
add_subdirectory(runtime)
add_subdirectory(kernels)
add_subdirectory(mesh)
add_subdirectory(dtensor)
add_subdirectory(nn)
add_subdirectory(fsdp)
add_subdirectory(tp)
add_subdirectory(train)
add_subdirectory(pipeline)
add_subdirectory(models)

# What users link, and <weft/weft.h>.
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/weft.h ${WEFT_INCLUDE_DIR}/weft/weft.h SYMBOLIC)
add_library(weft INTERFACE)
target_link_libraries(weft INTERFACE weft_models)
add_library(weft::weft ALIAS weft)

add_subdirectory(cli)

enable_testing()
if(WEFT_PROGRAMS)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()

if(WEFT_HAS_CUDA AND WEFT_CUDA_HOST)
  add_subdirectory(tests/cuda_host)
endif()
if(WEFT_TESTS)
  add_subdirectory(tests)
endif()
