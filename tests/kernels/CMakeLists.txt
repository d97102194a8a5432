weft_test(kernels
  SOURCES attention_test.cpp experts_test.cpp fused_test.cpp gemm_test.cpp map_test.cpp model_kernels_test.cpp reference.cpp
          quantized_test.cpp rig.cpp row_test.cpp thread_pool_test.cpp
  LIBRARIES weft_launch Eigen3::Eigen)
if(WEFT_HAS_CUDA)
  target_sources(kernels_test PRIVATE cuda_test.cpp self_check_test.cpp)
  target_link_libraries(kernels_test PRIVATE weft::cudart)
  if(WEFT_CUDA_HOST)
    target_compile_definitions(kernels_test PRIVATE WEFT_CUDA_HOST)
  endif()
  if(WEFT_HAS_CUTLASS)
    target_sources(kernels_test PRIVATE hopper_test.cpp)
  endif()
endif()

# What nvcc made of the memory-bound kernels. The test skips without NVIDIA's disassembler, which scripts/build fetches.
find_program(WEFT_PYTHON python3)
if(WEFT_HAS_CUDA AND NOT WEFT_CUDA_HOST AND WEFT_PYTHON)
  add_test(NAME kernel_report COMMAND ${WEFT_PYTHON} ${PROJECT_SOURCE_DIR}/scripts/kernel_report.py
                                      $<TARGET_OBJECTS:weft_kernels_cu> COMMAND_EXPAND_LISTS)
  set_tests_properties(kernel_report PROPERTIES SKIP_RETURN_CODE 77)
endif()

# Eigen is a hundred times slower unoptimised, and the references aren't what the sanitizers are there to check.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS "-O1;-g0;-fno-sanitize=all")

# The CPU kernels again, as they run on older processors.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(isa avx2 avx512)
    add_test(NAME kernels_on_${isa} COMMAND kernels_test --gtest_filter=*/cpu:QuantizedKernels.*)
    set_tests_properties(kernels_on_${isa} PROPERTIES ENVIRONMENT WEFT_MAX_ISA=${isa})
  endforeach()
  add_test(NAME kernels_on_avx_vnni COMMAND kernels_test --gtest_filter=QuantizedKernel.*/cpu)
  set_tests_properties(kernels_on_avx_vnni PROPERTIES ENVIRONMENT WEFT_MAX_ISA=avx_vnni)
endif()

# And as they run on processors with AMX.
if(WEFT_ONEDNN)
  add_test(NAME kernels_on_onednn COMMAND kernels_test --gtest_filter=GemmKernel.*/cpu)
  set_tests_properties(kernels_on_onednn PROPERTIES ENVIRONMENT WEFT_CPU_GEMM=onednn)
endif()
