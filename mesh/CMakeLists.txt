weft_library(mesh
  SOURCES agreement.cpp collective_checks.cpp collectives.cpp communicator.cpp device_mesh.cpp host_exchange.cpp job.cpp
          mesh_shape.cpp segments.cpp sum.cpp
          tcp/socket.cpp tcp/tcp_collective.cpp tcp/tcp_communicator.cpp
          threads/pending_collective.cpp threads/thread_world.cpp
  PUBLIC weft_kernels)
set_source_files_properties(sum.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(WEFT_HAS_CUDA)
  target_sources(weft_mesh PRIVATE cuda/fake_devices.cpp cuda/nccl_calls.cpp cuda/nccl_communicator.cpp
                                   cuda/nccl_session.cpp cuda/nccl_setup.cpp)
  weft_cuda_kernels(mesh cuda/sum.cu)
  target_link_libraries(weft_mesh PRIVATE weft::cudart weft::nccl)
else()
  target_sources(weft_mesh PRIVATE cuda/absent.cpp)
endif()

if(WEFT_GLOO)
  find_package(Gloo REQUIRED)
  target_sources(weft_mesh PRIVATE tcp/gloo.cpp)
  target_link_libraries(weft_mesh PRIVATE gloo)
else()
  target_sources(weft_mesh PRIVATE tcp/no_gloo.cpp)
endif()

