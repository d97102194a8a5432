#pragma once

#include "weft/kernels/cuda/pack.cuh"

// Matrix products of one warp, from tiles in shared memory into registers. bf16 runs on the tensor cores. f32 runs on
// plain multiply-adds, which keep its full precision, into accumulators of the same layout, so callers serve both.

namespace weft::detail::cuda {

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }

/// Two E4M3 codes. Tensor cores take them from the same places in the same registers as one bf16.
struct Fp8Pair {
  uint16_t bits;
};

/// Part of a tile, seen as [outer, depth], where depth is the dimension that a product sums over.
template <class T, int Pitch, bool Transposed>
struct Operand {
  using Element = T;
  const T* data;

  __device__ const T* at(int outer, int depth) const {
    return data + (Transposed ? depth * Pitch + outer : outer * Pitch + depth);
  }

  /// A 16x16 square as four 8x8 matrices, in the order that one left operand of ptx::multiply_add takes, or two right.
  template <bool Left>
  __device__ void load_square(uint32_t (&words)[4], int outer, int depth) const {
    const int matrix = lane_index() / 8;
    const int row = lane_index() % 8;
    outer += 8 * (Left ? matrix % 2 : matrix / 2);
    depth += 8 * (Left ? matrix / 2 : matrix % 2);
    ptx::load_matrices<Transposed>(words, Transposed ? at(outer, depth + row) : at(outer + row, depth));
  }
};

/// A matrix in shared memory. Its rows are padded by 16 bytes, which puts any eight in a row on different banks.
template <class T, int Rows, int Cols>
struct alignas(16) Tile {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kPitch = Cols + kVector;
  T data[Rows * kPitch];

  __device__ Operand<T, kPitch, false> rows_from(int first) const { return {data + first * kPitch}; }
  __device__ Operand<T, kPitch, true> cols_from(int first) const { return {data + first}; }

  /// The block's `Threads` threads start to copy `source` from (row, col) on, with zeros past its edges. The tile is
  /// ready after they have committed, waited and met at a barrier.
  template <int Threads>
  __device__ void start_load(const View& source, int64_t row, int64_t col) {
    constexpr int kAcross = least(Cols / kVector, Threads);
    constexpr int kDown = Threads / kAcross;
    static_assert(Rows % kDown == 0);
    const int rows = least<int64_t>(source.rows - row, Rows);
    const int cols = least<int64_t>(source.cols - col, Cols);
    const T* corner = source.row<const T>(row) + col;
    if (rows < Rows || cols < Cols || !is_aligned(source)) return start_ragged_load(corner, source.stride, rows, cols);

    const int r = threadIdx.x / kAcross;
    const int c = threadIdx.x % kAcross * kVector;
    corner += r * source.stride + c;
#pragma unroll
    for (int down = 0; down < Rows; down += kDown) {
#pragma unroll
      for (int across = 0; across < Cols; across += kAcross * kVector) {
        ptx::copy_async(&data[(r + down) * kPitch + c + across], corner + down * source.stride + across, 16);
      }
    }
  }

 private:
  __device__ void start_ragged_load(const T* corner, int64_t stride, int rows, int cols) {
#pragma unroll 1
    for (int index = threadIdx.x * kVector; index < Rows * Cols; index += blockDim.x * kVector) {
      const int r = index / Cols;
      const int c = index % Cols;
      T* target = &data[r * kPitch + c];
      if (r >= rows || c >= cols) {
        *reinterpret_cast<uint4*>(target) = {};
      } else if (const T* first = corner + r * stride + c; is_aligned(first)) {
        ptx::copy_async(target, first, least(cols - c, kVector) * sizeof(T));
      } else {
#pragma unroll
        for (int i = 0; i < kVector; ++i) target[i] = c + i < cols ? first[i] : T{};
      }
    }
  }
};

/// A [Rows, Cols] matrix spread over the registers of a warp, in pieces of 16x8. A lane holds two neighbouring columns
/// of two rows of each piece, so a row belongs to a run of four lanes.
template <int Rows, int Cols>
struct Fragment {
  static constexpr int kLanesInRow = 4;
  static constexpr int kMyRows = Rows / 8;
  static constexpr int kMyCols = Cols / 4;
  float piece[Rows / 16][Cols / 8][4] = {};

  /// The matrix's index of this lane's i-th row, and of its j-th column.
  __device__ static int row(int i) { return 8 * i + lane_index() / 4; }
  __device__ static int col(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }

  /// Indices must be known at compile time, or the registers move to memory.
  __device__ float& operator()(int i, int j) { return piece[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  /// Calls body(value, i, j) for this lane's elements.
  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
#pragma unroll
      for (int j = 0; j < kMyCols; ++j) body((*this)(i, j), i, j);
    }
  }

  /// *this += a bᵀ, over the first `Depth` of each.
  template <int Depth, class A, class B>
  __device__ void add_product(const A& a, const B& b) {
    if constexpr (std::is_same_v<typename B::Element, float>) {
#pragma unroll 2
      for (int depth = 0; depth < Depth; ++depth) {
        float left[kMyRows];
#pragma unroll
        for (int i = 0; i < kMyRows; ++i) left[i] = *a.at(row(i), depth);
        add_outer_product(left, b, depth);
      }
    } else {
#pragma unroll
      for (int depth = 0; depth < Depth; depth += 16) {
        uint32_t left[Rows / 16][4];
#pragma unroll
        for (int m = 0; m < Rows / 16; ++m) a.template load_square<true>(left[m], 16 * m, depth);
        add_squares(left, b, depth);
      }
    }
  }

  /// The same with `a` in registers. It is rounded to the type of `b`.
  template <int Depth, class B>
  __device__ void add_product(Fragment<16, Depth>& a, const B& b) {
    static_assert(Rows == 16);
    if constexpr (std::is_same_v<typename B::Element, float>) {
#pragma unroll
      for (int j = 0; j < a.kMyCols; ++j) {
#pragma unroll 1
        for (int holder = 0; holder < kLanesInRow; ++holder) {
          const float left[] = {__shfl_sync(kWholeWarp, a(0, j), holder, kLanesInRow),
                                __shfl_sync(kWholeWarp, a(1, j), holder, kLanesInRow)};
          add_outer_product(left, b, j / 2 * 8 + holder * 2 + j % 2);
        }
      }
    } else {
#pragma unroll
      for (int j = 0; j < a.kMyCols; j += 4) {
        const auto pair = [&](int i, int first) { return ptx::pack_bfloat16(a(i, first), a(i, first + 1)); };
        const uint32_t left[1][4] = {{pair(0, j), pair(1, j), pair(0, j + 2), pair(1, j + 2)}};
        add_squares(left, b, 4 * j);
      }
    }
  }

  /// What `write` needs of the block's shared memory, for each warp.
  using Staging = Tile<float, Rows, Cols>;

  /// out (+) = *this + bias, cut off at the edges of `out`. It goes through the start of shared memory to turn into
  /// packs. The whole block must call it, with no copies in flight.
  __device__ void write(const View& out, const View& bias = {}) {
    float* staged = (&shared<Staging>())[warp_index()].data;
    __syncthreads();
    for_each([&](float value, int i, int j) { staged[row(i) * Staging::kPitch + col(j)] = value; });
    __syncwarp();
#pragma unroll 1
    for (int index = lane_index() * kPack; index < Rows * Cols && index / Cols < out.rows; index += kWarp * kPack) {
      const int r = index / Cols;
      const int c = index % Cols;
      store(out, r, c, make_pack([&](int i) { return staged[r * Staging::kPitch + c + i]; }) + load(bias, 0, c));
    }
  }

 private:
  template <class B>
  __device__ void add_outer_product(const float (&left)[kMyRows], const B& b, int depth) {
#pragma unroll
    for (int j = 0; j < kMyCols; ++j) {
      const float right = *b.at(col(j), depth);
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) (*this)(i, j) += left[i] * right;
    }
  }

  template <class B>
  __device__ void add_squares(const uint32_t (&left)[Rows / 16][4], const B& b, int depth) {
#pragma unroll
    for (int n = 0; n < Cols / 8; n += 2) {
      uint32_t right[4];
      b.template load_square<false>(right, 8 * n, depth);
#pragma unroll
      for (int m = 0; m < Rows / 16; ++m) {
        if constexpr (std::is_same_v<typename B::Element, Fp8Pair>) {
          ptx::multiply_add_fp8(piece[m][n], left[m], right[0], right[1]);
          ptx::multiply_add_fp8(piece[m][n + 1], left[m], right[2], right[3]);
        } else {
          ptx::multiply_add(piece[m][n], left[m], right[0], right[1]);
          ptx::multiply_add(piece[m][n + 1], left[m], right[2], right[3]);
        }
      }
    }
  }
};

}  // namespace weft::detail::cuda
