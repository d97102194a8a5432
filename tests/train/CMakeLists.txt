weft_test(train_io SOURCES safetensors_test.cpp schedule_test.cpp tokens_test.cpp LIBRARIES weft_train)
