weft_library(pipeline SOURCES balance.cpp schedule.cpp split.cpp PUBLIC weft_nn)
