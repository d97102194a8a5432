#include "tests/cuda_host/kernels/warp.h"

#include <bit>
#include <cstring>

#include "tests/cuda_host/kernels/threads.h"

namespace weft::cuda_host {
namespace {

/// Has the warp run Operands::run(lanes), where lanes(i) is lane i's Operands.
template <class Operands>
Operands together(Operands mine) {
  meet_warp(
      [](const LaneOperands& all) {
        Operands::run([&](int lane) -> Operands& { return *static_cast<Operands*>(all[lane]); });
      },
      &mine);
  return mine;
}

struct Shuffle {
  float value;
  int source;
  float result = 0;

  static void run(auto lanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes(lane).result = lanes(lanes(lane).source).value;
  }
};

struct Ballot {
  bool vote;
  unsigned result = 0;

  static void run(auto lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= unsigned{lanes(lane).vote} << lane;
    for (int lane = 0; lane < kLanes; ++lane) lanes(lane).result = votes;
  }
};

struct LoadMatrices {
  uint32_t* words;
  const void* row;
  bool transposed;

  static void run(auto lanes) {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      kernel_rule(reinterpret_cast<uintptr_t>(lanes(lane).row) % 16 == 0,
                  "the rows of ldmatrix are aligned to 16 bytes");
      std::memcpy(matrices[lane / 8][lane % 8], lanes(lane).row, 16);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int group = lane / 4;
      const int pair = lane % 4 * 2;
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int i) -> uint32_t {
          return lanes(lane).transposed ? matrices[m][i][group] : matrices[m][group][i];
        };
        lanes(lane).words[m] = at(pair) | at(pair + 1) << 16;
      }
    }
  }
};

/// Element numbers and positions are those of the manual's "Matrix Fragments for mma.m16n8k16 with floating point
/// type", or with four elements in a word, of those for mma.m16n8k32.
template <int kInWord>
struct MultiplyAdd {
  static constexpr int kDepth = 8 * kInWord;

  float* c;
  const uint32_t* a;
  uint32_t b[2];

  static float element(const uint32_t* words, int i) {
    if (kInWord == 4) return from_e4m3(words[i / 4] >> (i % 4 * 8));
    return std::bit_cast<float>(words[i / 2] >> (i % 2 * 16) << 16);
  }

  static void run(auto lanes) {
    float left[16][kDepth];
    float right[kDepth][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int group = lane / 4;
      const int first = lane % 4 * kInWord;
      for (int i = 0; i < 4 * kInWord; ++i) {
        left[group + i / kInWord % 2 * 8][first + i % kInWord + i / (2 * kInWord) * kDepth / 2] =
            element(lanes(lane).a, i);
      }
      for (int i = 0; i < 2 * kInWord; ++i)
        right[first + i % kInWord + i / kInWord * kDepth / 2][group] = element(lanes(lane).b, i);
    }
    float product[16][8] = {};
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < kDepth; ++k) {
        for (int n = 0; n < 8; ++n) product[m][n] += left[m][k] * right[k][n];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      float* sums = lanes(lane).c;
      for (int i = 0; i < 4; ++i)
        sums[i] = add_truncating(sums[i], product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
  }
};

}  // namespace

int lane_id() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kLanes; }

void sync_warp() {
  meet_warp([](const LaneOperands& /*lanes*/) {}, nullptr);
}

float shuffle(float value, int source_lane) { return together(Shuffle{value, source_lane}).result; }

unsigned ballot(bool vote) { return together(Ballot{vote}).result; }

void load_matrices(uint32_t* words, const void* row, bool transposed) {
  together(LoadMatrices{words, row, transposed});
}

void multiply_add(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) { together(MultiplyAdd<2>{c, a, {b0, b1}}); }

void multiply_add_fp8(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  together(MultiplyAdd<4>{c, a, {b0, b1}});
}

}  // namespace weft::cuda_host
