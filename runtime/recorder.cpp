#include "weft/runtime/recorder.h"

#include "weft/runtime/error.h"
#include "weft/runtime/recipe.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

void Recorder::emit(Action action, std::span<const Operand> operands) {
  if (muted_) return;
  Emitted emitted{{std::move(action), context_}};
  for (const auto& [tensor, access] : operands) {
    const View view{nullptr,         tensor.rows(),  tensor.cols(),
                    tensor.stride(), tensor.dtype(), access == Access::accumulate};
    emitted.instruction.uses.push_back({nullptr, tensor.byte_offset(), tensor ? view : View{}, access});
    emitted.buffers.push_back(tensor.buffer());
  }
  submit(std::move(emitted));
}

void Recorder::submit(Emitted emitted) {
  for (Journal* journal : journals_) journal->emitted.push_back(emitted);

  Instruction& instruction = emitted.instruction;
  for (size_t i = 0; i < emitted.buffers.size(); ++i) {
    Buffer* buffer = emitted.buffers[i].get();
    if (buffer == nullptr) continue;
    check(&buffer->device->recorder() == this, "{}: an operand belongs to another rank.", instruction.action.name);
    restore(*buffer);
    check(buffer->allocation != nullptr,
          "{} in \"{}\" uses a tensor of another pipeline stage. Only the input of the module at a cut passes between "
          "stages, and modules must be registered in the order they run.",
          instruction.action.name, instruction.context.scope);
    check(!buffer->allocation->in_arena() || (recording() && buffer->allocation->epoch == program_epoch_),
          "{}: an operand was made inside a recording that has ended; keep values in tensors made outside it.",
          instruction.action.name);
    instruction.uses[i].allocation = buffer->allocation;
    buffer->allocation->written |= instruction.uses[i].access != Access::read;
  }

  if (recording()) return program_->push_back(std::move(instruction));
  std::vector<View> views;
  views.reserve(instruction.uses.size());
  for (const Use& use : instruction.uses) {
    views.push_back(use.view_at(use.allocation ? use.allocation->memory.get() : nullptr));
  }
  device_.execute(instruction, views);
}

Program Recorder::record(const std::function<void()>& body) {
  check(!recording(), "record: a recording is already open on this rank.");
  Program program;
  program_ = &program;
  program_epoch_ = ++epoch_;
  const ScopeExit close([this] {
    program_ = nullptr;
    ++epoch_;
  });
  body();
  return program;
}

void Recorder::allocate(const std::shared_ptr<Buffer>& buffer) {
  if (muted_) return;
  for (Journal* journal : journals_) journal->allocated.push_back(buffer);
  buffer->recipe = nullptr;
  buffer->allocation = std::make_shared<Allocation>(
      Allocation{buffer->bytes, recording() ? nullptr : buffer->device->allocate(buffer->bytes), program_epoch_});
}

ContextGuard::ContextGuard(Recorder& recorder, std::string scope, std::source_location source)
    : recorder_(recorder), outer_(recorder.context_) {
  recorder.context_.scope = std::move(scope);
  recorder.context_.source = source;
}

ContextGuard::ContextGuard(Recorder& recorder, Overlap overlap) : recorder_(recorder), outer_(recorder.context_) {
  recorder.context_.overlap = overlap;
  recorder.context_.batch = recorder.next_serial();
}

}  // namespace weft
