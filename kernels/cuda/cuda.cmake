weft_cuda_kernels(kernels
  cuda/attention.cu cuda/attention_backward.cu cuda/attention_mask.cu
  cuda/count.cu cuda/embedding.cu cuda/gemm.cu cuda/loss.cu cuda/map.cu
  cuda/norm.cu cuda/random.cu cuda/rope.cu cuda/strided.cu cuda/sum.cu cuda/trial_kernels.cu
  cuda/indexing.cu cuda/live_rows.cu cuda/topk.cu
  cuda/expert_rows.cu cuda/expert_sort.cu cuda/grouped_gemm.cu
  cuda/fp8_codes.cu cuda/fp8_gemm.cu)
target_sources(weft_kernels PRIVATE
  cuda/attention_call.cpp cuda/cublas_gemm.cpp cuda/cuda_kernels.cpp cuda/linear_call.cpp cuda/queue.cpp
  cuda/fp8_call.cpp cuda/grouped_call.cpp cuda/selector.cpp cuda/trial.cpp)
target_link_libraries(weft_kernels PRIVATE weft::cudart weft::cublasLt)

if(WEFT_HAS_CUDNN)
  target_sources(weft_kernels PRIVATE cuda/cudnn_attention.cpp)
  target_link_libraries(weft_kernels PRIVATE weft::cudnn)
  # The frontend only describes work for the GPU, and optimising it would take a minute.
  set_source_files_properties(cuda/cudnn_attention.cpp PROPERTIES COMPILE_OPTIONS -O0)
else()
  target_sources(weft_kernels PRIVATE cuda/no_cudnn.cpp)
endif()

if(WEFT_HAS_CUTLASS)
  weft_cuda_kernels(kernels HOPPER cuda/hopper/gemm.cu)
else()
  target_sources(weft_kernels PRIVATE cuda/hopper/no_cutlass.cpp)
endif()
