// Rounds the operands of a product to FP8, and transposes those whose depth runs down their columns.

#include <cuda_fp8.h>

#include "weft/kernels/cuda/fp8.h"
#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {
namespace {

constexpr int kCodesInVector = 16;
constexpr int kSquare = Fp8Product::kDepthGrain;

/// For a line whose largest magnitude is `largest`. E4M3's is 1.75 * 2^8. A line with an infinity keeps that as its
/// scale, and a NaN has a code of its own, so both reach the result.
__device__ float scale_for(float largest) {
  const int exponent = static_cast<int>((__float_as_uint(largest) + 0x1fffffU) >> 23) - 8;
  return largest == INFINITY ? largest : __uint_as_float(static_cast<unsigned>(most(exponent, 1)) << 23);
}

/// Two codes, with the first in the low byte.
__device__ uint32_t encode_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2(float2{first, second}, __NV_SATFINITE, __NV_E4M3);
}

/// Eight codes.
__device__ uint2 encode_pack(const Pack& pack) {
  const auto& v = pack.value;
  return {encode_pair(v[0], v[1]) | encode_pair(v[2], v[3]) << 16, encode_pair(v[4], v[5]) | encode_pair(v[6], v[7])
                                                                                                 << 16};
}

__device__ float decode_code(uint2 codes, int i) {
  __nv_fp8_e4m3 code;
  code.__x = static_cast<uint8_t>((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
  return static_cast<float>(code);
}

/// The eight codes of a row from `col` on.
__device__ uint2& codes_at(const View& codes, int64_t row, int64_t col) {
  return *static_cast<uint2*>(address_of(codes, row, col / 2));
}

__device__ View as_row(float* values, int64_t count) { return {values, 1, count, count, DType::f32}; }

/// How a team rounds a row. The whole block must call it.
template <class Load>
__device__ float round_row(const View& codes, int64_t row, int64_t cols, Load load_pack) {
  float largest = 0;
  for_my_packs(cols, [&](int64_t col) {
    const Pack pack = load_pack(col);
    unrolled<kPack>([&](int i) { largest = fmaxf(largest, fabsf(pack.value[i])); });
  });
  const float scale = scale_for(reduce_team(largest, Larger{})), inverse = 1 / scale;
  for_my_packs(round_up<int64_t>(cols, kCodesInVector), [&](int64_t col) {
    const Pack pack = load_pack(col);
    codes_at(codes, row, col) = encode_pack(make_pack([&](int i) { return pack.value[i] * inverse; }));
  });
  return scale;
}

__global__ void __launch_bounds__(kBlockThreads) quantize_kernel(View in, View out) {
  const int64_t row = team_index();
  const float scale = round_row(out, row, row < in.rows ? in.cols : 0, [&](int64_t col) { return load(in, row, col); });
  if (row < in.rows && leads_team()) *reinterpret_cast<float4*>(&scale_of_row(out, row)) = {scale, 0, 0, 0};
}

__global__ void __launch_bounds__(kBlockThreads) dequantize_kernel(View in, View out) {
  const auto [row, col] = pack_position(out.cols);
  if (row >= out.rows) return;
  const uint2 codes = codes_at(in, row, col);
  const float scale = scale_of_row(in, row);
  store(out, row, col, make_pack([&](int i) { return decode_code(codes, i) * scale; }));
}

__global__ void __launch_bounds__(kBlockThreads) weight_scales_kernel(View weight, float* scales) {
  const int64_t row = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (row < weight.rows) scales[row] = scale_of_row(weight, row);
}

/// The optional `weights` have a row for each group, which multiplies that group's rows first.
__global__ void __launch_bounds__(kBlockThreads)
    round_rows_kernel(View in, float* weights, formulas::Groups groups, View codes, float* scales) {
  const int64_t row = team_index();
  const bool is_live = row < groups.live_rows();
  if (weights != nullptr) weights += groups.group_of_row(row) * in.cols;
  const float scale = round_row(codes, row, is_live ? in.cols : 0, [&](int64_t col) {
    const Pack pack = load(in, row, col);
    return weights != nullptr ? pack * load(as_row(weights, in.cols), 0, col) : pack;
  });
  if (is_live && leads_team()) scales[row] = scale;
}

/// Row r of `largest` gets the largest magnitudes in every largest.rows-th row of `in`, from r on.
__global__ void __launch_bounds__(kBlockThreads) column_maxima_kernel(View in, formulas::Groups groups, View largest) {
  const auto [first, col] = pack_position(in.cols);
  if (first >= largest.rows) return;
  Pack so_far{};
  for (int64_t row = first, end = groups.live_rows(); row < end; row += largest.rows) {
    const Pack pack = load(in, row, col);
    so_far = make_pack([&](int i) { return fmaxf(so_far.value[i], fabsf(pack.value[i])); });
  }
  store(largest, first, col, so_far);
}

/// A team for each column.
__global__ void __launch_bounds__(kBlockThreads) column_scales_kernel(View largest, float* scales) {
  const int64_t col = team_index();
  float so_far = 0;
  for (int64_t row = threadIdx.x; row < largest.rows && col < largest.cols; row += blockDim.x)
    so_far = fmaxf(so_far, largest.row<float>(row)[col]);
  so_far = reduce_team(so_far, Larger{});
  if (col < largest.cols && leads_team()) scales[col] = scale_for(so_far);
}

/// Writes the columns of `in` as rows of codes. Either it is bf16 and `scales` has those of its columns, or it holds
/// codes already. A warp takes a square, and each lane turns 16 rows of 8 columns around in its registers. A group's
/// squares are its tasks, so it begins at kSquare times its first task.
template <bool kRounds>
__global__ void __launch_bounds__(kBlockThreads)
    transpose_kernel(View in, float* scales, formulas::Groups groups, View out) {
  const unsigned square = blockIdx.x * (kBlockThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const auto across = static_cast<unsigned>(ceil_div<int64_t>(out.rows, kSquare));
  const int64_t task = square / across, col = square % across * kSquare + lane % 8 * kPack;
  const int64_t depth = task * kSquare + lane / 8 * kCodesInVector;
  const int group = groups.group_of_task(task, kSquare);
  const int64_t top = groups.start(group) + depth - groups.first_task(group, kSquare) * kSquare;
  const int64_t rows = groups.start(group + 1) - top;
  if (col >= out.rows || rows <= 0) return;

  Pack inverses{};
  if constexpr (kRounds) {
    const Pack own = load(as_row(scales, in.cols), 0, col);
    inverses = make_pack([&](int i) { return 1 / own.value[i]; });
  }
  uint32_t lines[kPack][kCodesInVector / 4] = {};
  unrolled<kCodesInVector>([&](int row) {
    if (row >= rows) return;
    const uint2 codes = kRounds ? encode_pack(load(in, top + row, col) * inverses) : codes_at(in, top + row, col);
    unrolled<kPack>(
        [&](int i) { lines[i][row / 4] |= ((i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 0xff) << row % 4 * 8; });
  });
  unrolled<kPack>([&](int i) {
    if (col + i < out.rows)
      *static_cast<uint4*>(address_of(out, col + i, depth / 2)) = {lines[i][0], lines[i][1], lines[i][2], lines[i][3]};
  });
}

void transpose(const Queue& queue, const View& in, float* scales, const formulas::Groups& groups, const View& out) {
  const int64_t squares = groups.most_tasks(kSquare) * ceil_div<int64_t>(out.rows, kSquare);
  launch(queue, scales != nullptr ? transpose_kernel<true> : transpose_kernel<false>,
         {ceil_div(small_count(squares, "squares of an FP8 operand"), kBlockThreads / kWarp)}, in, scales, groups, out);
}

void round_columns(Queue queue, const View& in, const formulas::Groups& groups, const View& codes, float* scales) {
  constexpr int64_t kLeastRowsOfThread = 16, kMostParts = 512;
  const View largest = queue.scratch(std::clamp<int64_t>(in.rows / kLeastRowsOfThread, 1, kMostParts), in.cols);
  launch(queue, column_maxima_kernel, pack_grid(largest.rows, in.cols), in, groups, largest);
  launch(queue, column_scales_kernel, teams_of(least<int64_t>(largest.rows, kWarp), in.cols), largest, scales);
  transpose(queue, in, scales, groups, codes);
}

/// Fills the offsets of groups that are equally large.
void write_equal_offsets(const Queue& queue, const formulas::Groups& groups) {
  const View offsets{const_cast<int32_t*>(groups.offsets), 1, groups.count + 1, groups.count + 1, DType::i32};
  const int64_t each = groups.rows / groups.count;
  arange(queue, {.out = offsets}, {.step = static_cast<double>(each)});
}

}  // namespace

void quantize(Queue queue, const UnaryOperands<>& args) {
  launch(queue, quantize_kernel, team_grid(args.in.rows, args.in.cols), args.in, args.out);
}

void dequantize(Queue queue, const UnaryOperands<>& args) {
  launch(queue, dequantize_kernel, pack_grid(args.out.rows, args.out.cols), args.in, args.out);
}

Fp8Product lay_out_fp8(Queue& queue, const GemmOperands<>& args, const View& offsets, GemmOptions options) {
  const View &a = args.a, &b = args.b;
  const auto equal_groups = [&](int64_t count, int64_t rows) {
    return formulas::Groups(queue.scratch(1, count + 1, DType::i32), 0, small_count(rows, "rows of an FP8 operand"));
  };
  const formulas::Groups groups =
      offsets ? formulas::Groups(offsets, options.first_row, a.rows) : equal_groups(1, a.rows);
  const formulas::Groups weight_groups = equal_groups(groups.count, b.rows);
  const int64_t pairs = round_up<int64_t>(options.transpose_a ? a.rows : a.cols, kCodesInVector) / 2;
  const auto transposed = [&](int64_t lines, const formulas::Groups& along) {
    View codes = queue.scratch(lines, along.most_tasks(kSquare) * kSquare / 2, DType::bf16);
    if (!offsets) codes.cols = pairs;
    return codes;
  };

  GemmOperands<> codes = args;
  codes.a = options.transpose_a ? transposed(a.cols, groups) : queue.scratch(a.rows, pairs, DType::bf16);
  if (options.transpose_b) {
    codes.b.cols = pairs;
  } else {
    codes.b = transposed(args.out.cols, options.transpose_a ? groups : weight_groups);
  }
  auto* const a_scales = queue.scratch(1, codes.a.rows).row<float>(0);
  return {codes, a_scales, queue.scratch(1, codes.b.rows).row<float>(0), groups, weight_groups, options};
}

void round_operands(Queue queue, const GemmOperands<>& args, const View& offsets, const Fp8Product& product) {
  const GemmOperands<>& codes = product.args;
  if (!offsets) write_equal_offsets(queue, product.groups);
  if (product.options.transpose_a) {
    round_columns(queue, args.a, product.groups, codes.a, product.a_scales);
    return round_columns(queue, args.b, product.groups, codes.b, product.b_scales);
  }
  const bool along_depth = !product.options.transpose_b;
  float* const scales = along_depth ? queue.scratch(1, args.b.rows).row<float>(0) : product.b_scales;
  launch(queue, weight_scales_kernel, {ceil_div<int64_t>(args.b.rows, kBlockThreads)}, args.b, scales);
  launch(queue, round_rows_kernel, team_grid(args.a.rows, args.a.cols), args.a, along_depth ? scales : nullptr,
         product.groups, codes.a, product.a_scales);
  if (!along_depth) return;
  write_equal_offsets(queue, product.weight_groups);
  transpose(queue, args.b, nullptr, product.weight_groups, codes.b);
  map(queue, formulas::Fill{1}, std::array{View{product.b_scales, 1, codes.b.rows, codes.b.rows}});
}

}  // namespace weft::detail::cuda
