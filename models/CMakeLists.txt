weft_library(models
  SOURCES llama_config.cpp
  PUBLIC weft_runtime)
