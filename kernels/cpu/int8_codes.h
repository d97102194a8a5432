#pragma once

#include "weft/kernels/cpu/panels.h"

// Rounding to int8. A line's scale is its largest magnitude over 127, and an element's code is the integer nearest to
// its value times the inverse of that. The CPU multiplies unsigned bytes by signed ones, so the codes of a left factor
// have kCodeOffset added.
//
// A trained model has a few features that are far larger than the rest, and would leave those only a few codes. So a
// layer's input and its weight's rows first go through `hadamard`, which spreads each feature over its block. The
// operands of a weight's gradient are mixed likewise, across tokens.

namespace weft::detail::cpu {

inline constexpr uint8_t kCodeOffset = 128;
inline constexpr int64_t kCodesInStep = kStepBytes;

enum class Side { left, right };

/// Throws unless the CPU can multiply bytes.
void check_has_vnni();

/// Writes the codes of each row of the bf16 `source` times the columns' `weights`, `stride` bytes apart, and its scale.
void quantize_weighted_rows(const View& source, const float* weights, std::byte* codes, int64_t stride, float* scales);

/// The same for rows that are padded with zeros to whole blocks and go through `hadamard`. `temporary` has room for
/// one.
void quantize_mixed_rows(const View& source, Side side, std::byte* codes, int64_t stride, float* scales,
                         float* temporary);

/// Mixes each block of rows of the bf16 `source`, packs the codes of each column, and writes its scale. The right
/// side's scales undo the growth from mixing both. `scales` and the temporary `inverses` have room for whole panels.
void quantize_columns(const View& source, Side side, const Factor& to, float* scales, float* inverses);

/// Packs the columns of a matrix of codes, whose rows are `stride` bytes apart and hold whole panels.
void pack_code_columns(const std::byte* codes, int64_t rows, int64_t cols, int64_t stride, const Factor& to);

}  // namespace weft::detail::cpu
