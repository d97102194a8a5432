# Doubles of the CUDA runtime and NCCL, written to their real headers.
add_library(weft_cuda_host STATIC devices.cpp machine.cpp nccl.cpp nccl_kernels.cpp nccl_order.cpp streams.cpp)
target_include_directories(weft_cuda_host PRIVATE ${PROJECT_SOURCE_DIR} ${WEFT_INCLUDE_DIR})
target_include_directories(weft_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${WEFT_NCCL_INCLUDE_DIR})
target_compile_options(weft_cuda_host PRIVATE -O1)
target_link_libraries(weft_cuda_host PRIVATE Threads::Threads)
target_link_libraries(weft_cudart INTERFACE weft_cuda_host)
target_link_libraries(weft_nccl INTERFACE weft_cuda_host)

add_subdirectory(kernels)
