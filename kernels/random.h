#pragma once

#include "weft/kernels/elementary.h"
#include "weft/kernels/kernels.h"

// Counter-based random numbers, the same on every back end and however a tensor is sharded.

namespace weft::formulas {

struct RandomBits {
  uint32_t word[4];
};

/// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
WEFT_HOST_DEVICE inline RandomBits philox(uint64_t seed, uint64_t stream, uint64_t counter) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  RandomBits bits{{low(counter), high(counter), low(stream), high(stream)}};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * bits.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * bits.word[2];
    bits = {{high(second) ^ bits.word[1] ^ (low(seed) + round * 0x9E3779B9U), low(second),
             high(first) ^ bits.word[3] ^ (high(seed) + round * 0xBB67AE85U), low(first)}};
  }
  return bits;
}

/// The middle of one of 2^23 equal parts of (0, 1).
WEFT_HOST_DEVICE inline float uniform(uint32_t bits) {
  return (static_cast<float>(static_cast<int32_t>(bits >> 9)) + 0.5F) * 0x1p-23F;
}

/// The cosine and sine of 2 pi * turns, for turns in [0, 1]: Taylor's series at half the angle from pi, then doubled.
WEFT_HOST_DEVICE inline Values<2> point_on_circle(float turns) {
  const float half = 3.14159265F * (turns - 0.5F);
  float cosine = 1;
  float sine = 1;
  for (int n = 12; n > 0; n -= 2) {
    cosine = 1.0F - half * half * (1.0F / static_cast<float>(n * (n - 1))) * cosine;
    sine = 1.0F - half * half * (1.0F / static_cast<float>(n * (n + 1))) * sine;
  }
  sine *= half;
  return {sine * sine - cosine * cosine, -2.0F * sine * cosine};
}

/// The Box-Muller transform: two independent standard normal numbers.
WEFT_HOST_DEVICE inline Values<2> normal_pair(uint32_t radius_bits, uint32_t angle_bits) {
  const float radius = sqrtf(-2.0F * logarithm(uniform(radius_bits)));
  const Values<2> point = point_on_circle(uniform(angle_bits));
  return {radius * point.value[0], radius * point.value[1]};
}

/// Where a shard's element lies in the whole tensor.
WEFT_HOST_DEVICE inline int64_t random_index(const RandomOptions& options, int64_t row, int64_t col) {
  return (options.first_row + row) * options.total_cols + options.first_col + col;
}

/// The whole tensor's elements 4 * quad to 4 * quad + 3.
WEFT_HOST_DEVICE inline Values<4> normal_quad(const RandomOptions& options, int64_t quad) {
  const RandomBits bits = philox(options.seed, options.stream, static_cast<uint64_t>(quad));
  const Values<2> first = normal_pair(bits.word[0], bits.word[1]);
  const Values<2> second = normal_pair(bits.word[2], bits.word[3]);
  const auto scaled = [&](float normal) { return fmaf(normal, options.deviation, options.mean); };
  return {scaled(first.value[0]), scaled(first.value[1]), scaled(second.value[0]), scaled(second.value[1])};
}

}  // namespace weft::formulas
