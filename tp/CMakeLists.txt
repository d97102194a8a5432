weft_library(tp SOURCES fuse.cpp overlap.cpp parallelize.cpp PUBLIC weft_nn)
