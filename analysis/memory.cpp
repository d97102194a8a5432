#include "weft/analysis/memory.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "weft/nn/parameter_state.h"

namespace weft {

using namespace detail;

namespace {

using Allocations = std::unordered_set<const Allocation*>;

/// Adds the memory behind `tensor`, and returns its size unless it was there already.
size_t add_new(Allocations& allocations, const Tensor& tensor) {
  const Allocation* allocation = tensor ? tensor.buffer()->allocation.get() : nullptr;
  return allocation && allocations.insert(allocation).second ? Device::footprint(allocation->bytes) : 0;
}

/// If `instruction` has one of `allocations` among its inputs (or outputs), adds its outputs (or inputs).
void follow(const Instruction& instruction, bool from_inputs, Allocations& allocations) {
  const auto is_source = [&](const Use& use) { return (use.access == Access::read) == from_inputs; };
  const auto is_known = [&](const Use& use) { return is_source(use) && allocations.contains(use.allocation.get()); };
  if (std::ranges::none_of(instruction.uses, is_known)) return;
  for (const Use& use : instruction.uses) {
    if (use.allocation && !is_source(use)) allocations.insert(use.allocation.get());
  }
}

/// Gathered weights are what prefetches make of the weights; unreduced gradients, what deferred reductions read.
void classify_arena(const Executable& executable, Allocations weights, Allocations gradients, MemoryUse& memory) {
  const Program& program = executable.program();
  for (const Instruction& instruction : program) {
    if (instruction.context.overlap == Overlap::prefetch) follow(instruction, true, weights);
  }
  for (const Instruction& instruction : std::views::reverse(program)) {
    if (instruction.context.overlap == Overlap::defer) follow(instruction, false, gradients);
  }

  MemoryUse live, fullest;
  const auto bytes_like = [&](const Allocation* allocation) -> size_t& {
    return weights.contains(allocation)     ? live.gathered_weights
           : gradients.contains(allocation) ? live.unreduced_gradients
                                            : live.activations;
  };
  Allocations alive;
  for (size_t i = 0; i < program.size(); ++i) {
    for (const Use& use : program[i].uses) {
      const Allocation* allocation = use.allocation.get();
      if (!allocation || !allocation->in_arena() || executable.memory_plan().slots.at(allocation).lender) continue;
      if (!alive.insert(allocation).second) continue;
      bytes_like(allocation) += Device::footprint(allocation->bytes);
    }
    if (live.arena() > fullest.arena()) fullest = live;
    for (const Use& use : program[i].uses) {
      const Allocation* allocation = use.allocation.get();
      if (!alive.contains(allocation) || executable.memory_plan().slots.at(allocation).last_use != i) continue;
      alive.erase(allocation);
      bytes_like(allocation) -= Device::footprint(allocation->bytes);
    }
  }
  memory.gathered_weights = fullest.gathered_weights;
  memory.unreduced_gradients = fullest.unreduced_gradients;
  memory.activations = executable.arena_bytes() - fullest.gathered_weights - fullest.unreduced_gradients;
}

}  // namespace

MemoryUse detail::classify_memory(Trainer& trainer, const Batch& batch) {
  MemoryUse memory;
  Allocations weights, gradients;
  for (const auto& [name, parameter] : trainer.model().named_parameters()) {
    const ParameterState& state = parameter.state();
    memory.weights += add_new(weights, state.master) + add_new(weights, state.compute);
    memory.gradients += add_new(gradients, state.grad.local);
    for (const Accumulator& held : state.unreduced) memory.gradients += add_new(gradients, held.local);
  }
  Allocations moments;
  for (const auto& [name, slab] : trainer.optimizer().moments()) memory.optimizer += add_new(moments, slab);

  const auto arena_bytes = [](const Trainer::Segment& segment) { return segment.executable->arena_bytes(); };
  classify_arena(*std::ranges::max_element(trainer.segments(batch), {}, arena_bytes)->executable, weights, gradients,
                 memory);
  memory.inputs = batch.mesh().device().peak_bytes() - memory.total();
  return memory;
}

}  // namespace weft
