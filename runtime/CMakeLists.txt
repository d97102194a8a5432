weft_library(runtime
  SOURCES cpu_device.cpp device.cpp error.cpp executable.cpp passes.cpp planner.cpp program.cpp recipe.cpp
          recorder.cpp tensor.cpp
  PUBLIC fmt::fmt Threads::Threads)
