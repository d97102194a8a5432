weft_library(mesh
  SOURCES agreement.cpp collectives.cpp communicator.cpp device_mesh.cpp job.cpp host_exchange.cpp launch.cpp mesh_shape.cpp
          routes.cpp shortfall.cpp sum.cpp threads/host_courier.cpp threads/post.cpp threads/thread_world.cpp
  PUBLIC weft_kernels)
set_source_files_properties(sum.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(WEFT_HAS_CUDA)
  target_sources(weft_mesh PRIVATE cuda/fake_devices.cpp cuda/nccl_calls.cpp cuda/nccl_communicator.cpp
                                   cuda/nccl_session.cpp)
  weft_cuda_kernels(mesh cuda/sum.cu)
  target_link_libraries(weft_mesh PRIVATE weft::cudart weft::nccl)
else()
  target_sources(weft_mesh PRIVATE cuda/absent.cpp)
endif()

target_sources(weft_mesh PRIVATE
  process/child.cpp process/cohort.cpp process/connect.cpp process/environment.cpp process/file_store.cpp
  process/flight.cpp process/message_communicator.cpp process/rendezvous.cpp process/socket.cpp
  process/store_server.cpp process/supervisor.cpp process/tcp_store.cpp)
if(WEFT_GLOO)
  find_package(Gloo REQUIRED)
  target_sources(weft_mesh PRIVATE process/gloo.cpp)
  target_link_libraries(weft_mesh PRIVATE gloo)
else()
  target_sources(weft_mesh PRIVATE process/no_gloo.cpp)
endif()

