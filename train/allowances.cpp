#include "weft/train/allowances.h"

#include <algorithm>

namespace weft {

std::vector<Named<size_t>> Allowances::parts() const {
  std::vector<Named<size_t>> parts{{"workspace", workspace},
                                   {device == DeviceKind::cuda ? "CUDA context" : "process", process}};
  if (nccl > 0) parts.push_back({"NCCL buffers", nccl});
  return parts;
}

Allowances detail::guess_allowances(const DeviceMesh& mesh, std::span<const Trainer::Segment> segments) {
  constexpr size_t kMebibyte = size_t{1} << 20;
  // Attention's backward pass takes the most scratch memory, for f32 sums that are smaller than its operands.
  // On CUDA, a product in 8 bits may take more, for its rounded operands.
  size_t attention = 0, rounded = 0;
  for (const Trainer::Segment& segment : segments) {
    for (const Instruction& instruction : segment.executable->program()) {
      if (instruction.action.quantized) rounded = std::max(rounded, static_cast<size_t>(instruction.bytes()) / 2);
      if (instruction.action.kind != InstructionKind::attention) continue;
      attention = std::max(attention, static_cast<size_t>(instruction.bytes()));
    }
  }
  if (mesh.device().kind() == DeviceKind::cpu) {
    return {.process = 16 * kMebibyte, .workspace = 8 * kMebibyte + attention};
  }

  // With several axes, the whole mesh has a communicator and each axis has up to two.
  const size_t axes = std::ranges::count_if(mesh.shape(), [](const MeshAxis& axis) { return axis.size > 1; });
  const size_t communicators = axes > 1 ? 1 + 2 * axes : axes;
  return {.device = DeviceKind::cuda,
          .process = 768 * kMebibyte,
          .workspace = 64 * kMebibyte + attention + rounded,
          .nccl = communicators * 512 * kMebibyte};
}

}  // namespace weft
