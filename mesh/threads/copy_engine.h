#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "weft/mesh/sum.h"

namespace weft::detail {

/// Copies and sums between the buffers of ranks that share a process. A rank has one engine for each collective that
/// it has in flight, and whichever rank does the work uses its own engine for it. The calls come in the order below.
/// Those that mark and wait keep a GPU's streams in order; on the host, where work is done at once, they do nothing.
class CopyEngine {
 public:
  /// The most inputs that `sum` takes.
  static constexpr int kMaxSummands = 256;

  virtual ~CopyEngine() = default;

  /// The most elements that a rank takes on at a time, leaving the rest to other ranks that wait.
  virtual int64_t piece_size() const = 0;

  /// Called when a collective starts: this rank's buffers are ready once the work queued so far is done.
  virtual void mark_ready() {}
  /// Makes this engine's copies and sums wait until the buffers of `participant` are ready.
  virtual void wait_until_ready(CopyEngine& /*participant*/) {}
  virtual void copy(const void* input, void* output, size_t bytes) = 0;
  /// As `sum_in_order`.
  virtual void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) = 0;
  /// Tells `participant` that the collective is done once this engine's copies and sums are.
  virtual void mark_done(CopyEngine& /*participant*/) {}
  /// Called when the rank waits: its later work runs only once the collective is done.
  virtual void wait_until_done() {}

  /// Called after an error. Blocks until the copies and sums that any rank has queued are done.
  virtual void drain() noexcept {}
};

using CopyEngineFactory = std::function<std::unique_ptr<CopyEngine>()>;

class HostCopyEngine final : public CopyEngine {
 public:
  static std::unique_ptr<CopyEngine> make() { return std::make_unique<HostCopyEngine>(); }

  /// Small enough to stay in a core's cache while it is copied to one rank after another.
  int64_t piece_size() const override { return 64 << 10; }

  void copy(const void* input, void* output, size_t bytes) override { std::memcpy(output, input, bytes); }

  void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) override {
    sum_in_order(inputs, output, count, dtype);
  }
};

}  // namespace weft::detail
