weft_test(runtime SOURCES tensor_test.cpp LIBRARIES weft_runtime)
