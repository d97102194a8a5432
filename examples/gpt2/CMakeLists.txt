# The changes to GPT-2, which the example, a test and a benchmark share.
add_library(weft_gpt2 STATIC changes.cpp soft_cap.cpp)
target_include_directories(weft_gpt2 PUBLIC ..)
target_link_libraries(weft_gpt2 PUBLIC weft::weft)
if(WEFT_HAS_CUDA)
  weft_cuda_kernels(gpt2 soft_cap.cu)
  if(WEFT_CUDA_HOST)
    # On the host, this header brings threadIdx and the like.
    target_compile_options(weft_gpt2_cu PRIVATE -include weft/kernels/cuda/ptx.cuh)
  endif()
else()
  target_sources(weft_gpt2 PRIVATE no_cuda.cpp)
endif()
