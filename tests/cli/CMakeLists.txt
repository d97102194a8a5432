weft_test(cli SOURCES command.cpp parity_test.cpp resume_test.cpp train_test.cpp LIBRARIES weft_train)
add_dependencies(cli_test weft_cli)
target_compile_definitions(cli_test PRIVATE WEFT_CUDA_EMULATED=$<BOOL:${WEFT_CUDA_HOST}>)
