add_compile_options(${WEFT_POINTER_CHECKS})

weft_library(kernels SOURCES kernels.cpp PUBLIC weft_runtime)
target_compile_options(weft_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd>)

add_subdirectory(cpu)

if(WEFT_HAS_CUDA)
  include(cuda/cuda.cmake)
else()
  target_sources(weft_kernels PRIVATE no_cuda.cpp)
endif()
