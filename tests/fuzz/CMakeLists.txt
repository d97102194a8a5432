# scripts/fuzz links this with libFuzzer. Compiling it here keeps it up to date.
add_library(readers_fuzz OBJECT readers_fuzz.cpp)
target_link_libraries(readers_fuzz PRIVATE weft_models)
