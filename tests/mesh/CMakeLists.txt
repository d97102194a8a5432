weft_test(mesh
  SOURCES conformance_test.cpp device_test.cpp failure_test.cpp mesh_test.cpp transports.cpp
          ../support/allocations.cpp
  LIBRARIES weft_mesh)
