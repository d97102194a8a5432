#pragma once

#include <map>
#include <span>
#include <string>

#include "weft/dtensor/call_site.h"

namespace weft {

/// Inside a TrainingMode, zeroes each element with `probability` and scales up the others; elsewhere returns x. The
/// mask depends on the generator's counter, the module's path, the number of earlier calls in that module, the sample
/// and the element's place in it. So it is the same on every mesh, and it is computed again rather than stored.
DTensor dropout(const OpArgument& x, float probability);

/// What dropout's masks follow from. It lives on the device, so that a replayed program draws new ones.
/// A Trainer has its own. All ranks make theirs from one seed, and call it alike.
class Generator {
 public:
  Generator(const DeviceMesh& mesh, uint64_t seed);

  /// Moves on to the next step's masks; given the one f32 `when`, only if that is positive. It can be recorded.
  void advance(const Tensor& when = {}) const;
  /// Adds `count` to the numbers of the samples of later passes, until it is called again. It is never recorded.
  void skip_samples(int64_t count) const;
  /// Two f32 digits. Writing to them restores the generator.
  const DTensor& counter() const { return counter_; }

 private:
  friend class TrainingMode;

  DTensor counter_;
  Tensor skipped_;
};

namespace detail {

/// What the random ops of one forward pass draw on.
struct RandomSource {
  Tensor counter;
  Tensor samples;
  std::map<std::string, uint64_t> calls;  ///< How many there have been so far, by the module's path.
};

}  // namespace detail

/// Turns dropout on for one forward pass, which is for as long as it lives.
class TrainingMode {
 public:
  /// `samples` are the numbers, in the step's global batch, of those that the pass takes. With them, masks don't
  /// depend on how the batch is cut into micro-batches, for tensors whose first dimension runs through the samples.
  explicit TrainingMode(const Generator& generator, std::span<const int64_t> samples = {});
  TrainingMode(const TrainingMode&) = delete;
  TrainingMode& operator=(const TrainingMode&) = delete;
  ~TrainingMode() { recorder_.set_random_source(outer_); }

 private:
  detail::Recorder& recorder_;
  detail::RandomSource* outer_;
  detail::RandomSource source_;
};

}  // namespace weft
