add_compile_options(${WEFT_POINTER_CHECKS})

weft_library(mesh
  SOURCES axis_roles.cpp coordinates.cpp step_agreement.cpp
          agreement.cpp collective_checks.cpp collectives.cpp communicator.cpp device_mesh.cpp host_exchange.cpp job.cpp
          mesh_shape.cpp patience.cpp segments.cpp sum.cpp
          tcp/connect_peers.cpp tcp/peer_connection.cpp tcp/server.cpp tcp/socket.cpp tcp/tcp_collective.cpp
          tcp/tcp_communicator.cpp tcp/transport.cpp
          threads/pending_collective.cpp threads/thread_world.cpp
  PUBLIC weft_kernels)
set_source_files_properties(sum.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(WEFT_SANITIZE MATCHES thread)
  set_source_files_properties(sum.cpp PROPERTIES COMPILE_DEFINITIONS WEFT_SANITIZE_THREAD)
endif()

if(WEFT_HAS_CUDA)
  target_sources(weft_mesh PRIVATE cuda/fake_devices.cpp cuda/nccl_calls.cpp cuda/nccl_communicator.cpp
                                   cuda/nccl_session.cpp cuda/nccl_setup.cpp)
  weft_cuda_kernels(mesh cuda/sum.cu)
  target_link_libraries(weft_mesh PRIVATE weft::cudart weft::nccl)
else()
  target_sources(weft_mesh PRIVATE cuda/absent.cpp)
endif()

# Asio is all headers, and slow to compile. These two files alone include it, and no data of a collective passes through
# them, so they need no optimisation.
target_include_directories(weft_mesh SYSTEM PRIVATE ${WEFT_ASIO_INCLUDE_DIR})
set_source_files_properties(tcp/server.cpp tcp/socket.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_UNITY_BUILD_INCLUSION ON)
if(WEFT_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC warns that ThreadSanitizer ignores Asio's fences. One thread runs each io_context, so nothing relies on them.
  set_property(SOURCE tcp/server.cpp tcp/socket.cpp APPEND PROPERTY COMPILE_OPTIONS -Wno-tsan)
endif()
