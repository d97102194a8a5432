file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${WEFT_INCLUDE_DIR}/weft/cli SYMBOLIC)
add_executable(weft_cli commands.cpp console.cpp loss_plot.cpp main.cpp memory_check.cpp model_source.cpp outlet.cpp
                        plan_command.cpp profile.cpp setup.cpp stop_signals.cpp train.cpp train_options.cpp
                        verify_command.cpp)
target_sources(weft_cli PRIVATE data_files.cpp documents.cpp token_cache.cpp tokenizer.cpp)
target_sources(weft_cli PRIVATE options/data_names.cpp options/layers.cpp options/suggest.cpp options/toml_options.cpp)
target_sources(weft_cli PRIVATE run/assessment.cpp run/banner.cpp run/events.cpp run/exports.cpp run/health.cpp
                                run/interruptions.cpp run/logs.cpp run/metrics_file.cpp run/outputs.cpp run/progress.cpp
                                run/rank_run.cpp run/results.cpp run/run_file.cpp run/saver.cpp run/validation.cpp)
target_sources(weft_cli PRIVATE tuning.cpp run/export_contents.cpp)
target_sources(weft_cli PRIVATE advice.cpp optimizer.cpp rope_change.cpp)
target_sources(weft_cli PRIVATE launcher/child.cpp launcher/supervisor.cpp)
set_target_properties(weft_cli PROPERTIES OUTPUT_NAME weft)
target_link_libraries(weft_cli PRIVATE weft::weft CLI11::CLI11)
target_include_directories(weft_cli SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
# Parsing options takes no time, and optimising CLI11 and toml++ takes a lot.
set_source_files_properties(commands.cpp main.cpp train_options.cpp options/layers.cpp options/toml_options.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)

# `weft train` runs it from beside itself.
set(scripts ${PROJECT_SOURCE_DIR}/scripts)
file(GLOB modules CONFIGURE_DEPENDS ${scripts}/weft_tokenize/*.py)
add_custom_command(OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weft-tokenize
  COMMAND ${CMAKE_COMMAND} -DSCRIPTS=${scripts} -DOUT=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weft-tokenize
          -P ${PROJECT_SOURCE_DIR}/cmake/zipapp.cmake
  DEPENDS ${scripts}/tokenize_text.py ${modules} ${PROJECT_SOURCE_DIR}/cmake/zipapp.cmake
  VERBATIM)
add_custom_target(weft_tokenize DEPENDS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weft-tokenize)
add_dependencies(weft_cli weft_tokenize)
