weft_library(runtime
  SOURCES cpu_device.cpp device.cpp error.cpp executable.cpp host.cpp passes.cpp planner.cpp program.cpp
          program_builder.cpp recorder.cpp rematerializer.cpp tensor.cpp verifier.cpp
  PUBLIC fmt::fmt Threads::Threads)

if(WEFT_HAS_CUDA)
  target_sources(weft_runtime PRIVATE cuda/cuda_device.cpp cuda/event_stopwatch.cpp cuda/graphs.cpp
                                      cuda/handles.cpp cuda/uploader.cpp)
  target_link_libraries(weft_runtime PRIVATE weft::cudart)
  if(NOT WEFT_CUDA_HOST)
    set(lazy cuda/lazy/cublas.cpp cuda/lazy/nccl.cpp)
    if(WEFT_HAS_CUDNN)
      list(APPEND lazy cuda/lazy/cudnn.cpp)
    endif()
    target_sources(weft_runtime PRIVATE cuda/lazy/library.cpp ${lazy})
    target_link_libraries(weft_runtime PRIVATE weft::cublasLt weft::nccl weft::cudnn)
    # Each is an object of its own, so that a program that links one of the libraries itself can leave ours out.
    set_source_files_properties(${lazy} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
else()
  target_sources(weft_runtime PRIVATE cuda/absent.cpp)
endif()
