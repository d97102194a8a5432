# These tests look inside the doubles in tests/cuda_host, so they have no counterpart on hardware.
weft_test(nccl
  SOURCES calls_test.cpp double_test.cpp setup_test.cpp streams_test.cpp ../parallel/llama_run.cpp
  LIBRARIES weft_models weft_cuda_host)
