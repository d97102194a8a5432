#include "weft/dtensor/custom_op.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

void emit_custom(const DeviceMesh& mesh, const std::string& name, const CustomKernel& kernel,
                 const std::vector<Operand>& operands) {
  Device& device = mesh.device();
  Action action{.name = name, .run = kernel.cpu};
  if (device.kind() == DeviceKind::cuda) {
    check(kernel.cuda != nullptr, "{}: it has no CUDA kernel; give it one, or launch with DeviceKind::cpu.", name);
    action.run = [run = kernel.cuda, stream = compute_stream(device)](std::span<const View> views) {
      run(views, stream);
    };
  }
  check(action.run != nullptr, "{}: it has no CPU kernel; give it one, or launch with DeviceKind::cuda.", name);
  device.recorder().emit(std::move(action), operands);
}

std::vector<DTensor> CustomOp::operator()(const std::vector<DTensor>& inputs, std::source_location source) const {
  const detail::CallSite site(inputs.empty() ? DTensor{} : inputs[0], source);
  const auto is_float = [](const auto& tensor) { return tensor && tensor.dtype() != DType::i32; };
  const auto first_float = std::ranges::find_if(inputs, is_float);
  check(!inputs.empty() && inputs[0], "{}: it needs a first input.", name);
  OpCall op(name, signature, inputs);
  std::vector<Operand> locals;
  locals.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) locals.emplace_back(op.input(i));

  const size_t outputs = op.sharding().outputs.size();
  std::vector<Operand> operands = locals;
  for (size_t i = 0; i < outputs; ++i) {
    operands.push_back(write_to(op.output(i, first_float == inputs.end() ? DType::f32 : first_float->dtype())));
  }
  emit_custom(op.mesh(), name, forward, operands);
  if (!backward.cpu && !backward.cuda) return op.finish();

  return op.finish([locals, outputs, is_float, name = name + ".backward", kernel = backward](OpBackward& back) {
    std::vector<Operand> all = locals;
    for (size_t i = 0; i < outputs; ++i) all.emplace_back(back.grad(i));
    for (size_t i = 0; i < locals.size(); ++i) {
      all.push_back(write_to(is_float(locals[i].tensor) ? back.scratch(i, locals[i].tensor.dtype()) : Tensor{}));
    }
    emit_custom(back.mesh(), name, kernel, all);
    for (size_t i = 0; i < locals.size(); ++i) back.pass(i, all[locals.size() + outputs + i].tensor);
  });
}

}  // namespace weft
