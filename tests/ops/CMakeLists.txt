if(NOT TARGET weft_gpt2)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/gpt2 gpt2)
endif()

weft_test(ops
  SOURCES arithmetic_test.cpp checker_test.cpp dropout_test.cpp gpt2_test.cpp shape_test.cpp transformer_test.cpp
          experts_test.cpp functions_test.cpp indexing_test.cpp loss_test.cpp ../support/allocations.cpp
  LIBRARIES weft_gpt2)
# Cases for each op and mesh. 324 is every layout of two matrices on two axes; slower builds take a sample.
if(WEFT_SANITIZE)
  target_compile_definitions(ops_test PRIVATE WEFT_OP_CASES=8)
else()
  target_compile_definitions(ops_test PRIVATE WEFT_OP_CASES=$<IF:$<CONFIG:Debug>,64,324>)
endif()
if(WEFT_HAS_CUDA)
  target_sources(ops_test PRIVATE cuda_test.cpp)
  target_link_libraries(ops_test PRIVATE weft::cudart)
endif()
