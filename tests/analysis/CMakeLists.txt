weft_test(analysis
  SOURCES memory_check_test.cpp plan_test.cpp search_test.cpp trace_test.cpp verify_test.cpp ../parallel/llama_run.cpp
  LIBRARIES weft::weft)

weft_test(analysis_cli SOURCES commands_test.cpp ../cli/command.cpp ${PROJECT_SOURCE_DIR}/cli/loss_plot.cpp
                       LIBRARIES weft_train)
add_dependencies(analysis_cli_test weft_cli)
