weft_library(dtensor
  SOURCES autograd.cpp call_site.cpp distribute.cpp dtensor.cpp emit.cpp layout.cpp op.cpp print.cpp relocate.cpp route.cpp
          signature.cpp
          check_op.cpp custom_op.cpp quantized.cpp
          ops/activation.cpp ops/attention.cpp ops/dimensions.cpp ops/dropout.cpp ops/elementwise.cpp ops/embedding.cpp
          ops/linear.cpp ops/local_adapters.cpp
          ops/local_linear.cpp ops/loss.cpp ops/matmul.cpp ops/norm.cpp ops/rearrange.cpp
          ops/reduce.cpp ops/reshape.cpp ops/swiglu.cpp
          ops/experts.cpp ops/local_experts.cpp
          ops/compare.cpp ops/create.cpp ops/functions.cpp ops/gather.cpp ops/head_exchange.cpp ops/pointwise.cpp ops/topk.cpp
  PUBLIC weft_launch)
