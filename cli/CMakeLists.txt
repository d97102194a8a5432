find_package(CLI11 2.1 REQUIRED)

file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${WEFT_INCLUDE_DIR}/weft/cli SYMBOLIC)
add_executable(weft_cli checkpoints.cpp commands.cpp loss_plot.cpp main.cpp memory_check.cpp plan_command.cpp
                        profile.cpp report.cpp setup.cpp stop_signals.cpp train.cpp verify_command.cpp)
target_sources(weft_cli PRIVATE launcher/child.cpp launcher/supervisor.cpp)
set_target_properties(weft_cli PROPERTIES OUTPUT_NAME weft)
target_compile_definitions(weft_cli PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
target_link_libraries(weft_cli PRIVATE weft::weft CLI11::CLI11)
# Parsing options takes no time, and optimising CLI11 takes a lot.
set_source_files_properties(commands.cpp main.cpp PROPERTIES COMPILE_OPTIONS -O0)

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
