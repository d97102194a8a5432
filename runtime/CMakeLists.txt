weft_library(runtime
  SOURCES cpu_device.cpp device.cpp error.cpp executable.cpp host.cpp passes.cpp planner.cpp program.cpp
          program_builder.cpp recorder.cpp rematerializer.cpp tensor.cpp verifier.cpp
  PUBLIC fmt::fmt Threads::Threads)

if(WEFT_HAS_CUDA)
  target_sources(weft_runtime PRIVATE cuda/cuda_device.cpp cuda/event_stopwatch.cpp cuda/graphs.cpp
                                      cuda/handles.cpp cuda/uploader.cpp)
  target_link_libraries(weft_runtime PRIVATE weft::cudart)
else()
  target_sources(weft_runtime PRIVATE cuda/absent.cpp)
endif()
