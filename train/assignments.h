#pragma once

#include <vector>

#include "weft/nn/parameter_state.h"

namespace weft::detail {

/// What a step's forward passes assign to parameters, such as running statistics. It is held back until after the
/// update, since backward passes still read the old values. The calls are averaged by their numbers of samples, so the
/// result doesn't depend on how the batch was cut.
class Assignments {
 public:
  void emit_add(const Parameter& parameter, const DTensor& value, int64_t samples);
  /// Sets the parameters, if the one f32 `when` is positive.
  void emit_apply(const Tensor& when) const;

 private:
  struct Pending {
    Parameter parameter;
    Accumulator sum, samples;
  };

  std::vector<Pending> pending_;
};

}  // namespace weft::detail
