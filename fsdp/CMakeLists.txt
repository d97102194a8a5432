weft_library(fsdp SOURCES fully_shard.cpp replicate.cpp PUBLIC weft_nn)
