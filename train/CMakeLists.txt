add_compile_options(${WEFT_POINTER_CHECKS})

weft_library(train
  SOURCES allowances.cpp assignments.cpp batch.cpp kernel_choice.cpp memory_check.cpp micro_batches.cpp optimizer.cpp schedule.cpp
          fused_rules.cpp metrics.cpp step_recorder.cpp tally.cpp update_rule.cpp
          matrix_owners.cpp muon.cpp newton_schulz.cpp
          separable.cpp shared_error.cpp trainer.cpp
          checkpoint/checkpoint.cpp checkpoint/checkpointer.cpp checkpoint/manifest.cpp checkpoint/piece_index.cpp checkpoint/run_folder.cpp
          checkpoint/snapshot.cpp checkpoint/state.cpp
          data/file_kind.cpp data/mix_order.cpp data/permutation.cpp data/token_file.cpp data/token_formats.cpp
          data/token_loader.cpp data/token_stream.cpp data/document_file.cpp data/packing.cpp
          io/checksum.cpp io/claim.cpp io/convert.cpp io/file.cpp io/json.cpp io/region.cpp io/safetensors.cpp
          io/tensor_store.cpp
  PUBLIC weft_nn
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${XXHASH_LIBRARY})
target_include_directories(weft_train PRIVATE ${XXHASH_INCLUDE_DIR})
# Its loops must be vectorised to keep up with a disk.
set_source_files_properties(io/convert.cpp PROPERTIES COMPILE_OPTIONS -O3)
