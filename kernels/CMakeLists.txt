set(cpu_sources cpu/attention.cpp cpu/attention_backward.cpp cpu/attention_plan.cpp cpu/gemm.cpp cpu/map.cpp
                cpu/multiply.cpp cpu/norm.cpp cpu/pack.cpp cpu/random.cpp cpu/rope.cpp cpu/rows.cpp cpu/sum.cpp
                cpu/thread_pool.cpp cpu/vocabulary.cpp cpu/workers.cpp)

weft_library(kernels
  SOURCES kernels.cpp cpu/simd.cpp ${cpu_sources}
  PUBLIC weft_runtime)
target_compile_options(weft_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd>)

# Optimised in every build type. The two -fno flags let loops with sqrtf and with selections vectorise; they change
# no result.
set(cpu_options -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -U_GLIBCXX_ASSERTIONS)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND cpu_options -mavx2 -mfma)
endif()
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "${cpu_options}")

if(WEFT_ONEDNN)
  # oneDNN's own CMake package asks for OpenCL on Debian, so its header and library are found directly.
  find_path(DNNL_INCLUDE_DIR dnnl.hpp REQUIRED)
  find_library(DNNL_LIBRARY dnnl REQUIRED)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_sources(weft_kernels PRIVATE cpu/onednn_gemm.cpp)
  target_include_directories(weft_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(weft_kernels PRIVATE ${DNNL_LIBRARY} ${OpenMP_CXX_LIBRARIES})
else()
  target_sources(weft_kernels PRIVATE cpu/no_onednn.cpp)
endif()

if(WEFT_HAS_CUDA)
  include(cuda/cuda.cmake)
else()
  target_sources(weft_kernels PRIVATE no_cuda.cpp)
endif()
