#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "weft/runtime/program.h"
#include "weft/runtime/tensor.h"

namespace weft {

class DTensor;
class LossTerms;
class Parameter;

namespace detail {
class OpObserver;
class UseObserver;
class ProgramBuilder;
struct RandomSource;
}  // namespace detail

/// A tensor and what an instruction does to it. A plain Tensor is read; a null one is an absent operand.
struct Operand {
  Operand(Tensor tensor = {}, Access access = Access::read) : tensor(std::move(tensor)), access(access) {}

  Tensor tensor;
  Access access;
};

inline Operand write_to(Tensor tensor) { return {std::move(tensor), Access::write}; }
inline Operand add_to(Tensor tensor) { return {std::move(tensor), Access::accumulate}; }

/// When column and row parallel layers cut their GEMMs into pieces, to overlap them with their collectives.
enum class AsyncTp {
  automatic,  ///< Where the communicator gains by it, and the pieces are tall enough for efficient GEMMs.
  always,
  never,
};

namespace detail {

/// How ops are to shape their work. Outside a recording they use the defaults.
struct EmitOptions {
  AsyncTp async_tp = AsyncTp::never;
  bool fuse = false;  ///< Whether a linear layer's GEMM and its epilogue are one kernel.
};

/// An instruction, with the buffer behind each of its uses.
struct Emitted {
  Instruction instruction;
  std::vector<std::shared_ptr<Buffer>> buffers;
};

/// The one path from ops to a device: an instruction runs at once, or is kept if a recording is open.
class Recorder {
 public:
  explicit Recorder(Device& device) : device_(device) {}

  /// `roles` names the operands. Without it they are called "input" or "output".
  void emit(Action action, std::span<const Operand> operands, std::span<const std::string_view> roles = {});
  /// Emits only the start of a collective. Pass the result to `wait`, and leave the operands alone until then.
  [[nodiscard]] Emitted start(Action action, std::span<const Operand> operands);
  void wait(Emitted started);

  /// Calls `body` and returns the instructions that it emitted, none of which has run.
  Program record(const std::function<void()>& body, EmitOptions options = {});
  bool recording() const { return builder_ != nullptr; }
  const EmitOptions& options() const { return options_; }

  /// Emits a draft, which `replace_draft` may later make needless. See ProgramBuilder. Outside a recording, and in a
  /// module that is recomputed, both functions just call `body`.
  uint64_t emit_draft(const std::function<void()>& body);
  void replace_draft(uint64_t draft, const Tensor& result, const std::function<void()>& body);
  /// Says that nothing will replace the drafts so far, so that they need not keep their inputs any longer.
  void release_drafts();

  /// How far the recording has come.
  size_t position() const;
  /// Puts what `body` emits at an earlier `position`, unmuted and outside any capture. This is how a pipeline stage
  /// receives, before its work, the tensors that the work turned out to need.
  void emit_earlier(size_t position, const std::function<void()>& body);

  /// While muted, ops only work out shapes and layouts: instructions are dropped, and new tensors are placeholders.
  /// This is how a pipeline stage gets through the other stages' parts of the model.
  void set_muted(bool muted) { muted_ = muted; }
  bool muted() const { return muted_; }
  /// While it is set or the recorder is muted, parameters have stand-ins for values. A Trainer so records the part of a
  /// loss that depends on the batch alone.
  void set_weightless(bool weightless) { weightless_ = weightless; }
  bool stands_in_for_weights() const { return muted_ || weightless_; }
  /// Whether a Rematerializer is capturing the instructions, and so may emit them again.
  bool capturing() const { return !captures_.empty(); }
  /// Whether the outputs of memory-bound kernels are about to be evicted, while those of products are kept.
  bool capturing_cheap() const;

  /// Starts a new lifetime of `buffer`, with undefined contents.
  void allocate(const std::shared_ptr<Buffer>& buffer);

  /// Notes that an op has used `buffer`, a gathered copy of a sharded input. The next few ops may share it.
  void keep_gather(const std::shared_ptr<Buffer>& buffer);
  /// Evicts all but the latest of those, so that backward gathers them again. Which ones go depends only on the order
  /// of the ops, which all ranks share.
  void evict_older_gathers();

  /// Identifies the forward pass that is being made. Gathered weights and inputs are shared only within one, because
  /// their gradients are reduced once for each. A recording and a backward pass each end the current one.
  uint64_t forward_pass() const { return forward_pass_; }
  void begin_forward_pass() {
    ++forward_pass_;
    uncollected_loss_.clear();
    overwritten_ = {};
  }

  /// A number larger than any it has returned before.
  uint64_t next_serial() { return ++serial_; }

  const Context& context() const { return context_; }
  /// Moves the context on to another line of the model.
  void set_source(std::source_location source) { context_.source = source; }

  /// Null outside training, where random ops do nothing.
  RandomSource* random_source() const { return random_source_; }
  void set_random_source(RandomSource* source) { random_source_ = source; }

  /// Who is told of each op on this rank, if anyone. It must live until it is replaced.
  OpObserver* op_observer() const { return op_observer_; }
  void set_op_observer(OpObserver* observer) { op_observer_ = observer; }
  /// Likewise, who is told before a tensor's values or its place on the tape are used.
  UseObserver* use_observer() const { return use_observer_; }
  void set_use_observer(UseObserver* observer) { use_observer_ = observer; }

  /// Where `add_loss` and `add_metric` go, if anywhere.
  LossTerms* loss_terms() const { return loss_terms_; }
  void set_loss_terms(LossTerms* terms) { loss_terms_ = terms; }
  /// The name of an auxiliary loss that went nowhere in this forward pass, whose backward pass would so be wrong.
  std::string& uncollected_loss() { return uncollected_loss_; }

  /// While a Trainer calls its loss function, this takes the place of Parameter::assign.
  std::function<void(const Parameter&, const DTensor&)>& assignment_sink() { return assignment_sink_; }
  /// A frozen parameter that this forward pass read and then assigned to. The entries of the tape that were made in
  /// between may need its old value, so they can't run backward.
  struct Overwritten {
    std::string name;
    uint64_t read_at = 0, assigned_at = 0;
  };
  Overwritten& overwritten() { return overwritten_; }

 private:
  friend class ContextGuard;
  friend class Rematerializer;

  /// What has happened since a Rematerializer began to capture.
  struct Capture {
    bool cheap = false;
    bool silent = false;  ///< The instructions go no further than this capture.
    std::vector<std::shared_ptr<Buffer>> allocated;
    std::vector<Emitted> emitted;
  };

  Emitted prepare(Action action, std::span<const Operand> operands, std::span<const std::string_view> roles);
  void submit(Emitted emitted);

  Device& device_;
  ProgramBuilder* builder_ = nullptr;
  uint64_t recording_number_ = 0;
  EmitOptions options_;
  bool muted_ = false;
  bool weightless_ = false;
  std::vector<Capture*> captures_;
  std::deque<std::weak_ptr<Buffer>> gathers_;  ///< The oldest comes first.
  Context context_;
  RandomSource* random_source_ = nullptr;
  OpObserver* op_observer_ = nullptr;
  UseObserver* use_observer_ = nullptr;
  LossTerms* loss_terms_ = nullptr;
  std::string uncollected_loss_;
  std::function<void(const Parameter&, const DTensor&)> assignment_sink_;
  Overwritten overwritten_;
  uint64_t forward_pass_ = 0;
  uint64_t serial_ = 0;
};

/// Sets the context of the instructions emitted while it lives.
class ContextGuard {
 public:
  ContextGuard(Recorder& recorder, std::string scope, std::source_location source = std::source_location::current());
  ContextGuard(Recorder& recorder, Overlap overlap, const void* defer_target = nullptr);
  struct Required {};
  ContextGuard(Recorder& recorder, Required /*tag*/);
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard() { recorder_.context_ = std::move(outer_); }

 private:
  Recorder& recorder_;
  Context outer_;
};

}  // namespace detail

}  // namespace weft
