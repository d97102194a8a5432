#pragma once

#include <cstdint>

#include "weft/dtensor/ops/attention.h"

namespace weft {

/// How the rotary frequencies are stretched for sequences longer than those of pretraining.
struct RopeScaling {
  enum class Kind {
    none,
    linear,  ///< Every frequency is divided by `factor`.
    llama3,  ///< Low frequencies are divided by `factor`, high ones are kept, and those between are blended.
    yarn,    ///< The same with another blend, and attention's scores grow with `factor`.
  };

  Kind kind = Kind::none;
  double factor = 1;
  /// For llama3: pairs that turn fewer times than the first in `original_positions` are stretched in full, and those
  /// that turn more often than the second not at all.
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_positions = 8192;  ///< The length of the sequences of pretraining.
  /// For YaRN: the same two bounds, and whether the blend between them begins and ends at a whole pair.
  double beta_slow = 1;
  double beta_fast = 32;
  bool truncate = true;
  double attention_factor = 0;  ///< For YaRN: it multiplies q and k. 0 stands for `yarn_magnitude(factor)`.

  /// The RoPE with base `theta`, scaled.
  Rope rope(int64_t head_dim, double theta) const;

  bool operator==(const RopeScaling&) const = default;
};

/// What the YaRN paper multiplies q and k by: 1 + 0.1 * mscale * ln(factor), or 1 if nothing is stretched.
double yarn_magnitude(double factor, double mscale = 1);

}  // namespace weft
