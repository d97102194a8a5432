# What .cu files link to when they are compiled as C++. They are optimised, as they stand in for a GPU.
add_library(weft_cuda_shim STATIC fiber.cpp hopper.cpp threads.cpp warp.cpp)
target_include_directories(weft_cuda_shim PUBLIC ${PROJECT_SOURCE_DIR} ${WEFT_INCLUDE_DIR})
target_link_libraries(weft_cuda_shim PUBLIC weft_cuda_host PRIVATE fmt::fmt)
# The shim touches a kernel's memory only through memcpy and memset, which AddressSanitizer checks in any caller.
target_compile_options(weft_cuda_shim
  PRIVATE -O3 -fno-sanitize=all -fno-builtin-memcpy -fno-builtin-memset
  INTERFACE -O1 -iquote${CMAKE_CURRENT_SOURCE_DIR}/include -fno-strict-aliasing -Wno-unknown-pragmas)

add_library(weft_cuda_libraries STATIC cublaslt.cpp cudnn.cpp)
target_include_directories(weft_cuda_libraries PRIVATE ${PROJECT_SOURCE_DIR} ${WEFT_INCLUDE_DIR} include/cudnn)
target_link_libraries(weft_cuda_libraries PRIVATE weft_cuda_host)
target_compile_options(weft_cuda_libraries PRIVATE -O2 -ftree-vectorize)

target_link_libraries(weft_cublasLt INTERFACE weft_cuda_libraries $<LINK_ONLY:weft_cuda_shim>)
target_include_directories(weft_cudnn INTERFACE include/cudnn)
target_link_libraries(weft_cudnn INTERFACE weft_cuda_libraries)
