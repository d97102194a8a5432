# Every build compiles this, which keeps it up to date.
add_library(readers_fuzz OBJECT readers_fuzz.cpp)
target_link_libraries(readers_fuzz PUBLIC weft_models)

# scripts/fuzz links it with libFuzzer.
if(WEFT_SANITIZE MATCHES fuzzer)
  add_executable(readers_fuzzer)
  target_link_libraries(readers_fuzzer PRIVATE readers_fuzz)
  target_link_options(readers_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
