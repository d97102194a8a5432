# weft_fuzz_target(<name> <library>). Every build compiles <name>_fuzz.cpp, which keeps it up to date, and scripts/fuzz
# links it with libFuzzer.
function(weft_fuzz_target name library)
  add_library(${name}_fuzz OBJECT ${name}_fuzz.cpp)
  target_link_libraries(${name}_fuzz PUBLIC ${library})
  target_compile_options(${name}_fuzz PRIVATE -O0)
  if(WEFT_SANITIZE MATCHES fuzzer)
    add_executable(${name}_fuzzer)
    target_link_libraries(${name}_fuzzer PRIVATE ${name}_fuzz)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  endif()
endfunction()

weft_fuzz_target(readers weft_models)
weft_fuzz_target(messages weft_rpc)
