#include "weft/runtime/recorder.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/runtime/program_builder.h"
#include "weft/runtime/rematerializer.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

using namespace detail;

void Recorder::emit(Action action, std::span<const Operand> operands, std::span<const std::string_view> roles) {
  if (!muted_) submit(prepare(std::move(action), operands, roles));
}

Emitted Recorder::start(Action action, std::span<const Operand> operands) {
  Emitted emitted = prepare(std::move(action), operands, {});
  emitted.instruction.phase = Instruction::Phase::start;
  if (!muted_) submit(emitted);
  return emitted;
}

void Recorder::wait(Emitted started) {
  started.instruction.phase = Instruction::Phase::wait;
  if (!muted_) submit(std::move(started));
}

Emitted Recorder::prepare(Action action, std::span<const Operand> operands, std::span<const std::string_view> roles) {
  Emitted emitted{{.action = std::move(action), .context = context_, .id = next_serial()}};
  emitted.instruction.uses.reserve(operands.size());
  emitted.buffers.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& [tensor, access] = operands[i];
    const View view{nullptr,         tensor.rows(),  tensor.cols(),
                    tensor.stride(), tensor.dtype(), access == Access::accumulate};
    const std::string_view role = !roles.empty() ? roles[i] : access == Access::read ? "input" : "output";
    emitted.instruction.uses.push_back({nullptr, tensor.byte_offset(), tensor ? view : View{}, access, role});
    emitted.buffers.push_back(tensor.buffer());
  }
  return emitted;
}

void Recorder::submit(Emitted emitted) {
  if (capturing() && captures_.back()->silent) return captures_.back()->emitted.push_back(std::move(emitted));
  for (Capture* capture : captures_) capture->emitted.push_back(emitted);

  Instruction& instruction = emitted.instruction;
  for (size_t i = 0; i < emitted.buffers.size(); ++i) {
    Buffer* buffer = emitted.buffers[i].get();
    if (buffer == nullptr) continue;
    check(&buffer->device->recorder() == this, "{}: an operand belongs to another rank.", instruction.action.name);
    restore(*buffer);
    check(!buffer->quantized, "{} reads a weight that is at hand only in 8 bits; Parameter::value gives it in bf16.",
          instruction.action.name);
    check(buffer->allocation != nullptr,
          "{} uses a local tensor of another pipeline stage. Only a DTensor crosses a cut, so call to_local after it.",
          instruction.action.name);
    check(!buffer->allocation->in_arena() || (recording() && buffer->allocation->recording == recording_number_),
          "{}: an operand was made inside a recording that has ended; keep values in tensors made outside it.",
          instruction.action.name);
    instruction.uses[i].allocation = buffer->allocation;
    if (!recording() && instruction.uses[i].writes()) ++buffer->writes;
  }

  if (recording()) return builder_->append(std::move(instruction));
  std::vector<View> views;
  views.reserve(instruction.uses.size());
  for (const Use& use : instruction.uses) {
    views.push_back(use.view_at(use.allocation ? use.allocation->memory.get() : nullptr));
  }
  device_.execute(instruction, views);
}

Program Recorder::record(const std::function<void()>& body, EmitOptions options) {
  check(!recording(), "record: a recording is already open on this rank.");
  ProgramBuilder builder;
  builder_ = &builder;
  options_ = options;
  ++recording_number_;
  begin_forward_pass();
  const ScopeExit close([this] {
    builder_ = nullptr;
    options_ = {};
    begin_forward_pass();
  });
  body();
  return builder.finish();
}

uint64_t Recorder::emit_draft(const std::function<void()>& body) {
  const uint64_t draft = next_serial();
  recording() && !capturing() ? builder_->append_draft(draft, body) : body();
  return draft;
}

void Recorder::replace_draft(uint64_t draft, const Tensor& result, const std::function<void()>& body) {
  recording() ? builder_->replace_draft(draft, result.buffer()->allocation.get(), body) : body();
}

void Recorder::release_drafts() {
  if (recording()) builder_->release_all();
}

size_t Recorder::position() const { return builder_->size(); }

void Recorder::emit_earlier(size_t position, const std::function<void()>& body) {
  const ScopeExit resume([this, muted = std::exchange(muted_, false), captures = std::exchange(captures_, {})] {
    muted_ = muted;
    captures_ = captures;
  });
  builder_->insert(position, body);
}

bool Recorder::capturing_cheap() const { return std::ranges::any_of(captures_, &Capture::cheap); }

void Recorder::allocate(const std::shared_ptr<Buffer>& buffer) {
  if (muted_) return;
  for (Capture* capture : captures_) capture->allocated.push_back(buffer);
  buffer->allocation = std::make_shared<Allocation>(
      Allocation{buffer->bytes, recording() ? nullptr : buffer->device->allocate(buffer->bytes), recording_number_});
}

void Recorder::keep_gather(const std::shared_ptr<Buffer>& buffer) {
  // An entry keeps its place after its buffer has been freed, since ranks may free theirs at different times.
  std::erase_if(gathers_, [&](const std::weak_ptr<Buffer>& kept) { return kept.lock() == buffer; });
  gathers_.push_back(buffer);
}

void Recorder::evict_older_gathers() {
  constexpr size_t kKept = 2;
  for (; gathers_.size() > kKept; gathers_.pop_front()) {
    const std::shared_ptr<Buffer> buffer = gathers_.front().lock();
    if (buffer && buffer->allocation) buffer->gather->evict();
  }
}

ContextGuard::ContextGuard(Recorder& recorder, std::string scope, std::source_location source)
    : recorder_(recorder), outer_(recorder.context_) {
  recorder.context_.scope = std::move(scope);
  recorder.context_.source = source;
}

ContextGuard::ContextGuard(Recorder& recorder, Required /*tag*/) : recorder_(recorder), outer_(recorder.context_) {
  recorder.context_.required = true;
}

ContextGuard::ContextGuard(Recorder& recorder, Overlap overlap, const void* defer_target)
    : recorder_(recorder), outer_(recorder.context_) {
  recorder.context_.overlap = overlap;
  recorder.context_.defer_group = recorder.next_serial();
  recorder.context_.defer_target = defer_target;
}

}  // namespace weft
