weft_test(models SOURCES config_test.cpp export_test.cpp families_test.cpp weights_test.cpp LIBRARIES weft_models)
