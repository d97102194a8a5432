#include "weft/train/data/permutation.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace weft::detail {
namespace {

/// One step of the SplitMix64 generator.
uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

// A Feistel network permutes the numbers of an even count of bits, whatever its round function. Applying it again
// until the result is below `size` permutes just those.
int64_t shuffled_index(int64_t index, int64_t size, uint64_t seed, uint64_t epoch) {
  constexpr uint64_t kRounds = 8;
  constexpr int kFewestBits = 4;  // Narrower halves shuffle unevenly.
  const int half = std::max(kFewestBits, static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1, key = scramble(scramble(seed) + epoch);
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half, right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (scramble(key ^ (right * kRounds + round)) & mask));
    }
    value = (left << half) | right;
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

}  // namespace weft::detail
