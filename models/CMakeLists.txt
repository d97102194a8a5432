weft_library(models
  SOURCES byte_tokenizer.cpp config_json.cpp export.cpp hugging_face.cpp llama.cpp llama_config.cpp llama_plan.cpp
          presets.cpp source_files.cpp
  PUBLIC weft_fsdp weft_pipeline weft_tp weft_train
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
