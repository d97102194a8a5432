weft_library(tp SOURCES linear.cpp parallelize.cpp ring.cpp PUBLIC weft_nn)
