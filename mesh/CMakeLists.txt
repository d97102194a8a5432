weft_library(mesh
  SOURCES collectives.cpp communicator.cpp device_mesh.cpp job.cpp launch.cpp mesh_shape.cpp routes.cpp sum.cpp
          threads/host_courier.cpp threads/post.cpp threads/thread_world.cpp
  PUBLIC weft_kernels)
set_source_files_properties(sum.cpp PROPERTIES COMPILE_OPTIONS -O3)

target_sources(weft_mesh PRIVATE cuda/absent.cpp)
