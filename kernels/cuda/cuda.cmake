weft_cuda_kernels(kernels
  cuda/attention.cu cuda/attention_backward.cu cuda/embedding.cu cuda/gemm.cu cuda/loss.cu cuda/map.cu cuda/norm.cu
  cuda/random.cu cuda/rope.cu cuda/sum.cu)
target_sources(weft_kernels PRIVATE cuda/cublas_gemm.cpp cuda/cuda_kernels.cpp cuda/queue.cpp cuda/no_cudnn.cpp)
target_link_libraries(weft_kernels PRIVATE weft::cudart weft::cublasLt)
