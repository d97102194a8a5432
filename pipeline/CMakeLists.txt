weft_library(pipeline SOURCES balance.cpp crossings.cpp parameter_uses.cpp schedule.cpp split.cpp PUBLIC weft_nn)
