#include "weft/runtime/executable.h"

#include "weft/runtime/error.h"
#include "weft/runtime/passes.h"
#include "weft/runtime/recorder.h"

namespace weft::detail {
namespace {

constexpr std::byte kNanInEveryType{0xff};

}  // namespace

Executable::Executable(Device& device, Program program, std::span<const Allocation* const> lenders)
    : device_(device.shared_from_this()) {
  optimize(program);
  plan_ = plan_memory(program, lenders);
  for (const Instruction& instruction : program) {
    for (const Use& use : instruction.uses) {
      if (use.allocation && use.allocation->refresh) copies_.insert(use.allocation.get());
    }
  }
  program_ = std::make_shared<const Program>(std::move(program));
}

void Executable::bind(std::shared_ptr<std::byte> arena, bool poison) {
  arena_ = std::move(arena);
  poison_ = poison;
  replay_ = nullptr;
  if (!arena_) return;
  views_.clear();
  for (const Instruction& instruction : program()) {
    auto& views = views_.emplace_back();
    for (const Use& use : instruction.uses) views.push_back(use.view_at(address_of(use.allocation.get())));
  }
  replay_ = device_->make_replay([this] { queue_instructions(); });
}

void Executable::run() {
  check(!device_->recorder().recording(), "a program can't run while another is being recorded.");
  if (!arena_) bind(device_->allocate(plan_.bytes));
  for (const Allocation* copy : copies_) copy->refresh();
  // The program may change weights, so none that was gathered before it may be used again.
  device_->recorder().begin_forward_pass();
  try {
    replay_();
  } catch (...) {
    // Unwinding may free the arena, which the collectives in flight still use.
    for (const Instruction& instruction : program()) {
      if (instruction.asynchronous()) instruction.action.collective->abandon();
    }
    throw;
  }
}

std::byte* Executable::address_of(const Allocation* allocation) const {
  if (allocation == nullptr) return nullptr;
  if (!allocation->in_arena()) return allocation->memory.get();
  const MemoryPlan::Slot& slot = plan_.slots.at(allocation);
  return (slot.lender != nullptr ? slot.lender->memory : arena_).get() + slot.offset;
}

void Executable::queue_instructions() const {
  if (poison_) device_->fill(arena_.get(), kNanInEveryType, plan_.bytes);
  for (size_t i = 0; i < program().size(); ++i) {
    try {
      device_->execute(program()[i], views_[i]);
    } catch (const Error&) {
      if (program()[i].asynchronous()) throw;  // A collective's errors name it already.
      rethrow_at(program()[i].context);
    }
    if (!poison_) continue;
    for (const Use& use : program()[i].uses) {
      const auto slot = plan_.slots.find(use.allocation.get());
      if (slot == plan_.slots.end() || slot->second.last_use != i) continue;
      device_->fill(address_of(slot->first), kNanInEveryType, use.allocation->bytes);
    }
  }
}

}  // namespace weft::detail
