weft_library(fsdp SOURCES equal_shards.cpp fully_shard.cpp replicate.cpp sharded_embedding.cpp unit.cpp PUBLIC weft_nn)
