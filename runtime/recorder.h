#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "weft/runtime/program.h"
#include "weft/runtime/tensor.h"

namespace weft {

class OpObserver;

/// A tensor and what an instruction does to it. A plain Tensor is read; a null one is an absent operand.
struct Operand {
  Operand(Tensor tensor = {}, Access access = Access::read) : tensor(std::move(tensor)), access(access) {}

  Tensor tensor;
  Access access;
};

inline Operand write_to(Tensor tensor) { return {std::move(tensor), Access::write}; }
inline Operand add_to(Tensor tensor) { return {std::move(tensor), Access::accumulate}; }

/// An instruction, with the buffer behind each of its uses.
struct Emitted {
  Instruction instruction;
  std::vector<std::shared_ptr<Buffer>> buffers;
};

/// What the random ops of one forward pass draw on. See TrainingMode.
struct RandomSource {
  Tensor counter;
  Tensor samples;
  std::map<std::string, uint64_t> calls;  ///< So far, by scope.
};

/// The one path from ops to a device: an instruction runs at once, or is kept if a recording is open.
class Recorder {
 public:
  explicit Recorder(Device& device) : device_(device) {}

  void emit(Action action, std::span<const Operand> operands);

  /// Calls `body` and returns the instructions that it emitted, none of which has run.
  Program record(const std::function<void()>& body);
  bool recording() const { return program_ != nullptr; }

  /// While muted, ops only work out shapes and layouts: instructions are dropped, and new tensors are placeholders.
  void set_muted(bool muted) { muted_ = muted; }
  bool muted() const { return muted_; }
  /// Whether a Recipe is noting the instructions, and so may emit them again.
  bool noting() const { return !journals_.empty(); }

  /// Starts a new lifetime of `buffer`, with undefined contents.
  void allocate(const std::shared_ptr<Buffer>& buffer);

  /// Values computed in an earlier epoch may be stale, so caches of them are keyed by it.
  /// A recording has an epoch of its own; a backward pass and a change of weights each end one.
  uint64_t epoch() const { return epoch_; }
  void next_epoch() { ++epoch_; }

  /// A number larger than any it has returned before.
  uint64_t next_serial() { return ++serial_; }

  const Context& context() const { return context_; }

  /// Null outside training, where random ops do nothing.
  RandomSource* random_source() const { return random_source_; }
  void set_random_source(RandomSource* source) { random_source_ = source; }

  /// Who is told of each op on this rank, if anyone. It must live until it is replaced.
  OpObserver* op_observer() const { return op_observer_; }
  void set_op_observer(OpObserver* observer) { op_observer_ = observer; }

 private:
  friend class ContextGuard;
  friend class Recipe;

  /// What has happened since a Recipe began to take notes.
  struct Journal {
    std::vector<std::shared_ptr<Buffer>> allocated;
    std::vector<Emitted> emitted;
  };

  void submit(Emitted emitted);

  Device& device_;
  Program* program_ = nullptr;
  uint64_t program_epoch_ = 0;
  bool muted_ = false;
  std::vector<Journal*> journals_;
  Context context_;
  RandomSource* random_source_ = nullptr;
  OpObserver* op_observer_ = nullptr;
  uint64_t epoch_ = 0;
  uint64_t serial_ = 0;
};

/// Sets the context of the instructions emitted while it lives.
class ContextGuard {
 public:
  ContextGuard(Recorder& recorder, std::string scope, std::source_location source = std::source_location::current());
  ContextGuard(Recorder& recorder, Overlap overlap);
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard() { recorder_.context_ = std::move(outer_); }

 private:
  Recorder& recorder_;
  Context outer_;
};

}  // namespace weft
