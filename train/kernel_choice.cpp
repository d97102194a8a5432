#include "weft/train/kernel_choice.h"

#include <unordered_map>

#include "weft/kernels/kernels.h"
#include "weft/mesh/host_exchange.h"

namespace weft::detail {
namespace {

/// Makes the calls of a program's matrix products. Allocations get addresses that are aligned as the real ones will be
/// and lie far apart, but have no memory behind them.
void call_products(const Program& program) {
  constexpr uintptr_t kApart = uintptr_t{1} << 44;
  for (const Instruction& instruction : program) {
    if (instruction.action.flops == 0) continue;
    std::unordered_map<const Allocation*, uintptr_t> addresses;
    std::vector<View> views;
    for (const Use& use : instruction.uses) {
      const uintptr_t address = addresses.try_emplace(use.allocation.get(), (views.size() + 1) * kApart).first->second;
      views.push_back(use.view_at(reinterpret_cast<std::byte*>(address)));  // NOLINT(performance-no-int-to-ptr)
    }
    instruction.action.run(views);
  }
}

}  // namespace

void choose_kernels(const DeviceMesh& mesh, const std::vector<const Program*>& programs) {
  const auto calls = [&] {
    for (const Program* program : programs) call_products(*program);
  };
  // A rank that learns of a fault must check the kernels that it falls back on, and may find another.
  while (const std::optional<std::string> findings = mesh.kernels().rehearse(calls)) {
    if (!mesh.kernels().adopt(all_gather_text(mesh, *findings, "the choice of kernels"))) return;
  }
}

}  // namespace weft::detail
