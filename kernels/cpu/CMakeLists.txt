# The loops, which are optimised in every build type. The -fno flags let those with sqrtf or selections vectorise, and
# change no result.
add_library(weft_cpu_kernels OBJECT
  attention.cpp attention_backward.cpp attention_blocks.cpp attention_plan.cpp
  gemm.cpp map.cpp multiply.cpp norm.cpp pack.cpp random.cpp
  rope.cpp rows.cpp strided.cpp sum.cpp thread_pool.cpp vocabulary.cpp workers.cpp
  experts.cpp grouped_gemm.cpp indexing.cpp topk.cpp
  hadamard.cpp int8_codes.cpp int8_gemm.cpp)
target_link_libraries(weft_cpu_kernels PRIVATE weft_runtime)
target_compile_options(weft_cpu_kernels PRIVATE
  -O3 -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math -U_GLIBCXX_ASSERTIONS)
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  # The compiler's limits on inlining are for each translation unit, so joining these could change their speed.
  set_target_properties(weft_cpu_kernels PROPERTIES UNITY_BUILD OFF)
endif()
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # Clang's `flatten` inlines only one level, and what it leaves out is built for the baseline.
  target_compile_options(weft_cpu_kernels PRIVATE -mllvm=-inline-threshold=5000 -Wno-pass-failed)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(weft_cpu_kernels PRIVATE -mavx2 -mfma -mprfchw)
endif()
target_sources(weft_kernels PRIVATE simd.cpp $<TARGET_OBJECTS:weft_cpu_kernels>)

if(WEFT_ONEDNN)
  target_sources(weft_kernels PRIVATE onednn_gemm.cpp)
  target_include_directories(weft_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(weft_kernels PRIVATE ${DNNL_LIBRARY} ${OpenMP_CXX_LIBRARIES})
else()
  target_sources(weft_kernels PRIVATE no_onednn.cpp)
endif()
