weft_test(rpc SOURCES autograd_test.cpp calls_test.cpp processes_test.cpp reader_test.cpp references_test.cpp
          LIBRARIES weft_rpc weft_fsdp)
