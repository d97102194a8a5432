weft_library(tp SOURCES parallelize.cpp PUBLIC weft_nn)
