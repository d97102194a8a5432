weft_library(dtensor
  SOURCES autograd.cpp distribute.cpp dtensor.cpp emit.cpp layout.cpp op.cpp print.cpp relocate.cpp route.cpp
          signature.cpp
          ops/attention.cpp ops/elementwise.cpp ops/embedding.cpp ops/linear.cpp ops/loss.cpp ops/norm.cpp
          ops/reduce.cpp ops/reshape.cpp
  PUBLIC weft_mesh)
