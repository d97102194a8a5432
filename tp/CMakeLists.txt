weft_library(tp SOURCES overlap.cpp parallelize.cpp PUBLIC weft_nn)
