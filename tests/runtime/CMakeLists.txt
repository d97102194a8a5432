weft_test(runtime SOURCES host_test.cpp program_test.cpp tensor_test.cpp verifier_test.cpp LIBRARIES weft_runtime weft_train)
