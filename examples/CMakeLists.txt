# weft_example(<name> [arguments]) builds bin/<name> from <name>.cpp. Each checks its own result, and runs as a test.
function(weft_example name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE weft::weft)
  add_test(NAME example.${name} COMMAND ${name} ${ARGN})
endfunction()

weft_example(ddp)
weft_example(dpo)
weft_example(encoder)
weft_example(encoder_decoder)
weft_example(fsdp_tp)
weft_example(mesh_tour)
weft_example(own_communicator)
weft_example(pipeline)

foreach(name rpc_actors rpc_batching rpc_ddp_embedding rpc_parameter_server)
  weft_example(${name})
  # They spend their time in the library, and optimising them would double the time to build them.
  target_compile_options(${name} PRIVATE -O0)
endforeach()
if(TARGET weft_cli)
  # On the CPU, since each process would need a GPU of its own.
  add_test(NAME example.rpc_ddp_embedding.processes
           COMMAND weft_cli launch --nproc-per-node 4 -- $<TARGET_FILE:rpc_ddp_embedding>)
  set_tests_properties(example.rpc_ddp_embedding.processes
                       PROPERTIES ENVIRONMENT "CUDA_VISIBLE_DEVICES=;WEFT_HOST_GPUS=0")
endif()

add_subdirectory(gpt2)
weft_example(train_gpt2)
target_link_libraries(train_gpt2 PRIVATE weft_gpt2)
