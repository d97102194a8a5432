weft_test(parallel
  SOURCES any_mesh_test.cpp any_model_test.cpp extension_test.cpp fsdp_test.cpp fuse_test.cpp llama_run.cpp lora_test.cpp
          examples_test.cpp experts_test.cpp objective_test.cpp optimizer_test.cpp pipeline_test.cpp
          rope_test.cpp tp_test.cpp trainer_test.cpp ../support/allocations.cpp
  LIBRARIES weft::weft)
target_sources(parallel_test PRIVATE any_pipeline_test.cpp context_test.cpp gemm_dtype_test.cpp muon_test.cpp)
if(WEFT_CUDA_HOST)
  target_sources(parallel_test PRIVATE fallback_test.cpp)
endif()
