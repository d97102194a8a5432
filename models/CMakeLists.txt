weft_library(models
  SOURCES adapter.cpp host_adapter.cpp peft_config.cpp peft_folder.cpp
          byte_tokenizer.cpp config_json.cpp export.cpp family.cpp hugging_face.cpp language_model.cpp model_config.cpp
          parallelize.cpp presets.cpp rope_json.cpp rope_scaling.cpp source_files.cpp tensor_map.cpp
          llama.cpp llama_config.cpp llama_family.cpp llama_json.cpp llama_plan.cpp
          gemma3.cpp gemma3_family.cpp gpt2.cpp gpt2_family.cpp gpt2_plan.cpp
          sparse_llama.cpp sparse_llama_family.cpp
  PUBLIC weft_fsdp weft_pipeline weft_tp weft_train
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
