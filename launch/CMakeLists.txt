weft_library(launch
  SOURCES connect.cpp environment.cpp launch.cpp membership.cpp process_group.cpp rendezvous.cpp
          store/file_store.cpp store/store_server.cpp store/tcp_store.cpp
  PUBLIC weft_mesh)
