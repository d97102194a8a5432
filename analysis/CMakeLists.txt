weft_library(analysis
  SOURCES arena_trace.cpp choices.cpp cuts.cpp dry_mesh.cpp estimate.cpp hardware.cpp json.cpp list_meshes.cpp memory.cpp
          plan.cpp probe.cpp rank_plan.cpp report.cpp search.cpp sketch.cpp trace.cpp verify.cpp workload.cpp
  PUBLIC weft_train
  PRIVATE weft_pipeline $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
