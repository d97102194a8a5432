# Run by `cmake --install`, which installs these headers and no others. What a header here needs from the inside of the
# library is in the namespace weft::detail, like everything in the headers that are not installed.

set(headers
  weft.h
  runtime/buffer.h runtime/collective_kind.h runtime/custom_kernel.h runtime/device.h runtime/dtype.h runtime/error.h
  runtime/executable.h runtime/planner.h runtime/program.h runtime/recorder.h runtime/shape.h runtime/tensor.h
  runtime/view.h
  kernels/activations.h kernels/exponential.h kernels/formulas.h kernels/kernels.h kernels/operands.h
  kernels/elementary.h kernels/functions.h kernels/selections.h
  mesh/collectives.h mesh/communicator.h mesh/coordinates.h mesh/device_mesh.h
  launch/launch.h
  dtensor/autograd.h dtensor/call_site.h dtensor/check_op.h dtensor/custom_op.h dtensor/dtensor.h dtensor/emit.h dtensor/layout.h
  dtensor/op.h dtensor/ops.h dtensor/ops/activation.h dtensor/ops/attention.h dtensor/ops/dropout.h
  dtensor/ops/elementwise.h dtensor/ops/embedding.h dtensor/ops/linear.h dtensor/ops/loss.h dtensor/ops/matmul.h
  dtensor/ops/norm.h dtensor/ops/rearrange.h dtensor/ops/reduce.h dtensor/ops/reshape.h dtensor/signature.h
  dtensor/ops/compare.h dtensor/ops/create.h dtensor/ops/functions.h dtensor/ops/gather.h dtensor/ops/number.h
  dtensor/ops/experts.h dtensor/ops/topk.h
  nn/balance.h nn/experts.h nn/gemm_dtype.h
  nn/layers.h nn/lora.h nn/materialize.h nn/loss_terms.h nn/module.h nn/parameter.h nn/recompute.h
  fsdp/fully_shard.h fsdp/replicate.h
  tp/linear.h tp/parallelize.h
  pipeline/split.h
  train/allowances.h train/batch.h train/checkpoint/checkpoint.h train/checkpoint/checkpointer.h
  train/checkpoint/state.h train/data/document_file.h train/data/packing.h
  train/data/mix_order.h train/data/token_file.h train/data/token_loader.h
  train/data/token_stream.h train/io/file.h train/io/region.h train/io/safetensors.h train/io/tensor_store.h
  train/fused_rules.h train/muon.h train/update_rule.h
  train/optimizer.h train/metrics.h train/schedule.h train/shared_error.h train/trainer.h
  models/adapter.h models/rope_scaling.h
  models/export.h models/hugging_face.h models/language_model.h models/llama.h models/llama_config.h models/llama_plan.h
  models/model_config.h models/parallelize.h models/gemma3.h models/gpt2.h models/sparse_llama.h
  rpc/autograd.h rpc/function.h rpc/future.h rpc/launch.h rpc/payload.h rpc/remote_module.h rpc/rpc.h rpc/worker.h
  analysis/dry_mesh.h analysis/estimate.h analysis/hardware.h analysis/json.h analysis/memory.h analysis/plan.h
  analysis/rank_plan.h analysis/report.h analysis/search.h analysis/trace.h analysis/verify.h analysis/workload.h)

get_filename_component(includes "${includes}" ABSOLUTE BASE_DIR "${CMAKE_INSTALL_PREFIX}")
foreach(header IN LISTS headers)
  get_filename_component(folder "${includes}/weft/${header}" DIRECTORY)
  file(INSTALL "${source}/${header}" DESTINATION "${folder}")
endforeach()
