weft_test(mesh
  SOURCES agreement_test.cpp conformance_test.cpp device_test.cpp failure_test.cpp mesh_test.cpp transports.cpp
          ../support/allocations.cpp
  LIBRARIES weft_launch)
if(WEFT_GLOO)
  target_sources(mesh_test PRIVATE gloo_transport.cpp)
endif()
