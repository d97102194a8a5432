weft_test(process SOURCES environment_test.cpp rendezvous_test.cpp store_test.cpp LIBRARIES weft_launch)

# Whole jobs, as real processes. A worker is a user's program that misbehaves to order.
add_executable(worker worker.cpp ../support/allocations.cpp)
target_include_directories(worker PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(worker PRIVATE weft::weft)
target_compile_options(worker PRIVATE -O0)

weft_test(jobs SOURCES cluster_test.cpp failure_test.cpp hosts_test.cpp launcher_test.cpp other_launchers_test.cpp
          LIBRARIES weft_train)
add_dependencies(jobs_test worker weft_cli)
if(NOT WEFT_SANITIZE)
  add_library(nfs_cache MODULE nfs_cache.cpp)
  target_link_libraries(nfs_cache PRIVATE ${CMAKE_DL_LIBS})
  target_compile_definitions(jobs_test PRIVATE WEFT_NFS_CACHE="$<TARGET_FILE:nfs_cache>")
  add_dependencies(jobs_test nfs_cache)
endif()
