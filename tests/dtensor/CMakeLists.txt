weft_test(dtensor SOURCES autograd_test.cpp redistribute_test.cpp LIBRARIES weft_dtensor)
