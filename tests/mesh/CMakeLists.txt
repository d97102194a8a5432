weft_test(mesh
  SOURCES agreement_test.cpp conformance_test.cpp device_test.cpp failure_test.cpp mesh_test.cpp transports.cpp
          tcp_test.cpp ../support/allocations.cpp
  LIBRARIES weft_launch)
