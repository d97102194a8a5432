weft_test(train_io
  SOURCES checkpoint_test.cpp claim_test.cpp mix_order_test.cpp documents_test.cpp
          safetensors_test.cpp schedule_test.cpp token_loader_test.cpp tokens_test.cpp
          ../support/allocations.cpp
  LIBRARIES weft_train)
