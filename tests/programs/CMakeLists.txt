add_library(drawn_programs STATIC builder.cpp builder_layers.cpp draw.cpp draw_layers.cpp draw_model.cpp draw_ops.cpp
            draw_indexing.cpp draw_plan.cpp model.cpp outcome.cpp program.cpp run.cpp)
target_include_directories(drawn_programs PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(drawn_programs PUBLIC -O0)
target_link_libraries(drawn_programs PUBLIC weft::weft)

weft_test(programs SOURCES programs_test.cpp LIBRARIES drawn_programs)

# Some programs run as processes, under `weft launch`.
add_executable(programs_rank rank.cpp)
target_link_libraries(programs_rank PRIVATE drawn_programs)
add_dependencies(programs_test programs_rank weft_cli)
