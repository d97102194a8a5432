weft_library(pipeline SOURCES balance.cpp deadlock.cpp stage.cpp stages.cpp PUBLIC weft_nn)
