weft_library(nn
  SOURCES layers.cpp lora.cpp loss_terms.cpp materialize.cpp module.cpp parameter.cpp parameter_state.cpp parameter_unit.cpp
          recompute.cpp balance.cpp experts.cpp gemm_dtype.cpp
  PUBLIC weft_dtensor)
