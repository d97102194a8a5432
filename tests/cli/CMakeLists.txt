weft_test(cli SOURCES command.cpp data_files_test.cpp parity_test.cpp resume_test.cpp train_test.cpp LIBRARIES weft_train)
target_sources(cli_test PRIVATE branch_test.cpp logs_test.cpp options_test.cpp outputs_test.cpp recipe_test.cpp
                                saving_test.cpp ${PROJECT_SOURCE_DIR}/cli/run/health.cpp)
add_dependencies(cli_test weft_cli)
target_compile_definitions(cli_test PRIVATE WEFT_CUDA_EMULATED=$<BOOL:${WEFT_CUDA_HOST}>)

find_program(WEFT_PYTHON python3)
# The tests of `weft train` need the interpreter itself, since a shim for it may depend on the PATH.
execute_process(COMMAND ${WEFT_PYTHON} -c "import sys; print(sys.executable, end='')" OUTPUT_VARIABLE python)
target_compile_definitions(cli_test PRIVATE WEFT_PYTHON="${python}" WEFT_SANITIZED=$<BOOL:${WEFT_SANITIZE}>)
if(WEFT_PYTHON AND NOT WEFT_SANITIZE)
  add_test(NAME tokenize_text COMMAND ${WEFT_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/tokenize_test.py)
  set_tests_properties(tokenize_text PROPERTIES SKIP_RETURN_CODE 77)
  add_test(NAME tensorboard COMMAND ${WEFT_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/tensorboard_test.py $<TARGET_FILE:weft_cli>)
  set_tests_properties(tensorboard PROPERTIES SKIP_RETURN_CODE 77)
endif()
