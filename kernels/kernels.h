#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "weft/kernels/activations.h"
#include "weft/kernels/formulas.h"
#include "weft/kernels/functions.h"
#include "weft/kernels/operands.h"
#include "weft/kernels/selections.h"
#include "weft/runtime/device.h"
#include "weft/runtime/view.h"

namespace weft {

using Formula =
    std::variant<formulas::Fill, formulas::Identity, formulas::KeepIf, formulas::Affine, formulas::Add,
                 formulas::Multiply, formulas::SwiGlu, formulas::SwiGluBackward, formulas::ClipGradients,
                 formulas::AdamWCorrections, formulas::AdamWUpdate, formulas::SgdUpdate, formulas::Divide,
                 formulas::DivideBackward, formulas::CountUp, formulas::Function, formulas::FunctionBackward,
                 formulas::Gelu<formulas::NormalCdf>, formulas::GeluBackward<formulas::NormalCdf>,
                 formulas::Gelu<formulas::TanhCdf>, formulas::GeluBackward<formulas::TanhCdf>, formulas::Softmax,
                 formulas::SoftmaxBackward, formulas::LogSoftmax, formulas::LogSoftmaxBackward, formulas::MergeLogits,
                 formulas::Binary, formulas::Select, formulas::MaximumBackward, formulas::Clamp,
                 formulas::ClampBackward, formulas::AssignIf, formulas::MuonMomentum, formulas::MatrixQuadratic,
                 formulas::MuonUpdate>;

/// An operand of `map` as formula F is to see it.
template <class F>
View as_seen_by(View operand) {
  if (formulas::SeesIntegerBits<F> && operand.dtype == DType::i32) operand.dtype = DType::f32;
  return operand;
}

struct GemmOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  int64_t first_row = 0;   ///< Where `a` begins among the rows that `live_rows` or `offsets` count.
  bool quantized = false;  ///< Multiplies in 8 bits. See Kernels::quantize.
};

/// The bf16 elements that a row of `cols` takes up once it is quantised: a byte for each, padded to a multiple of 16,
/// and 16 more bytes that begin with the row's scale.
WEFT_HOST_DEVICE constexpr int64_t quantized_cols(int64_t cols) { return round_up<int64_t>(cols, 16) / 2 + 8; }

WEFT_HOST_DEVICE inline float& scale_of_row(const View& quantized, int64_t row) {
  return *reinterpret_cast<float*>(quantized.row<BFloat16>(row) + quantized.cols - 8);
}

/// How many of a GEMM's `rows` of `a` matter. It reads the operand `live_rows`, so it must run on the device.
WEFT_HOST_DEVICE inline int64_t rows_that_matter(int64_t rows, const int32_t* live_rows, int64_t first_row) {
  const int64_t live = live_rows != nullptr ? *live_rows - first_row : rows;
  return live < 0 ? 0 : live < rows ? live : rows;
}

/// The GEMM of only the first `rows` rows of `a`, with no `live_rows`.
GemmOperands<> first_rows_of(GemmOperands<> args, GemmOptions options, int64_t rows);

struct SumOptions {
  bool squares = false;
};

struct CountOptions {
  bool non_negative = false;
};

struct NormOptions {
  float epsilon = 0;
  float weight_offset = 0;  ///< Is added to each weight, in f32.
};

struct RopeOptions {
  int64_t first_token = 0;  ///< Unless positions are given, row r is at (first_token + r) mod table.rows.
  bool inverse = false;
};

/// Query head h of the model reads its KV head h / group.
struct AttentionOptions {
  int64_t seq = 0;  ///< q holds whole sequences of this many rows.
  int64_t head_dim = 0;
  int64_t group = 1;
  int64_t first_head = 0;     ///< The model's index of the first query head in q.
  int64_t first_kv_head = 0;  ///< The same for k and v, which hold at least the heads that q reads.
  bool causal = true;         ///< Query i sees no key after its own, which is key i + keys() - seq.
  int64_t window = 0;         ///< If positive, a causal query sees only this many keys, its own included.
  float scale = 0;            ///< Of the scores, if it is positive. Otherwise that is 1 / sqrt(head_dim).
  int64_t key_seq = 0;        ///< If positive, the rows of a sequence in k and v. Otherwise they have `seq`.

  WEFT_HOST_DEVICE int64_t keys() const { return key_seq > 0 ? key_seq : seq; }
};

/// This rank's part of a vocabulary. An id at or past `size` (or below 0, except for a target) is an Error on the
/// CPU; on CUDA, where a kernel can't throw, its results are NaN.
struct VocabularyShard {
  int64_t first = 0;
  int64_t size = 0;         ///< Of the whole vocabulary.
  int64_t padding_id = -1;  ///< Tokens with this id add nothing to an embedding's gradient.
};

/// Element (r, c) is a function of seed, stream and (first_row + r) * total_cols + first_col + c alone.
struct RandomOptions {
  uint64_t seed = 0;
  uint64_t stream = 0;
  int64_t first_row = 0;
  int64_t first_col = 0;
  int64_t total_cols = 0;
  float mean = 0;
  float deviation = 1;
};

/// Places the elements of a matrix in another array. Its rows count through several dimensions, innermost first.
struct Strides {
  static constexpr int kMaxDims = 7;

  int64_t first = 0;
  int64_t col_stride = 1;
  int dims = 0;
  int64_t extent[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};

  WEFT_HOST_DEVICE int64_t row_start(int64_t row) const {
    int64_t index = first;
    for (int dim = 0; dim < kMaxDims && dim < dims; row /= extent[dim++]) index += row % extent[dim] * stride[dim];
    return index;
  }
};

struct DropoutOptions {
  float probability = 0;    ///< Of dropping an element, which is honoured to within 2^-17.
  uint64_t site = 0;        ///< Tells apart the calls of one step.
  int64_t sample_size = 1;  ///< The whole tensor is a row of samples of this many elements.
  Strides whole;            ///< Where this shard lies in it. Its columns are neighbours there too.
};

struct ArangeOptions {
  double start = 0;
  double step = 1;
};

/// An indexed array is [blocks, held, inner] and its index is [blocks, picks, inner], both contiguous. An index below
/// 0, or at or past `size`, is an Error on the CPU. On CUDA, where a kernel can't throw, it leaves a NaN in the result,
/// or the lowest i32.
struct IndexedDimension {
  int64_t first = 0;  ///< This rank holds `held` indices of the dimension, from this one on.
  int64_t held = 0;
  int64_t size = 0;  ///< Of the whole dimension.
  int64_t picks = 0;
  int64_t inner = 1;
};

struct TopkOptions {
  int64_t first = 0;  ///< The index of column 0.
  bool largest = true;
};

/// This rank's part of a layer's experts. A choice at or past `size` is an Error on the CPU. On CUDA, where a kernel
/// can't throw, `combine` gives NaN for that token.
struct ExpertShard {
  int64_t first = 0;
  int64_t size = 0;  ///< Of the whole layer.
};

/// A run of the rows that `sort_by_expert` has put in order. It is as long as the buffers that hold it.
struct ExpertPiece {
  int64_t first_row = 0;
  int64_t top_k = 1;  ///< How many experts each token chooses.
};

/// A GEMM, and the call of `map` that follows on its result.
struct FusedGemm {
  enum class Epilogue { none, add, swiglu, swiglu_backward };

  GemmOperands<> args;
  GemmOptions options;
  Epilogue epilogue = Epilogue::none;
  std::array<View, 5> operands;  ///< Of the map. The first is the product, or for SwiGLU its left half.

  /// For any epilogue but `none`.
  Formula formula() const;
  /// Those of `operands` that are present.
  std::span<const View> map_operands() const;
};

/// Arithmetic on one rank's memory, queued on its compute stream.
///
/// Every kernel takes any row stride and any size, empty included, computes in fp32, and gives the same bits for the
/// same call. Operands in the compute type (f32 or bf16) share one type unless a kernel says otherwise. Outputs
/// marked (+) honour View::accumulate. Scratch memory is one workspace that only grows, so a call that has been made
/// before never allocates.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Applies a formula to each element. `operands` are its inputs, then its outputs (+), each of any type. Only
  /// Identity, Fill and formulas that see integers' bits write i32, and Identity between equal types keeps the bits. An
  /// input with one row or one column is broadcast to the first output's shape. Later outputs may be absent. An output
  /// may be the same view as an input.
  virtual void map(const Formula& formula, std::span<const View> operands) = 0;

  /// Sums `in` down to the shape of `out` (+), which is [1, cols], [rows, 1] or [1, 1] and of either float type.
  virtual void sum(const UnaryOperands<>& args, SumOptions options) = 0;

  /// The same from i32 to i32, exactly, or with `non_negative` the number of elements that are 0 or more. The results
  /// must fit.
  virtual void count(const UnaryOperands<>& args, CountOptions options) = 0;

  /// out (+) = op(a) op(b) + bias. `bias` is optional and [1, out.cols]; `out` may be f32 when the rest is bf16.
  /// Linear layers use it as x wᵀ (forward), dy w (input gradient) and dyᵀ x (weight gradient).
  ///
  /// The optional `live_rows` is one i32 on the device, which says that only so many of the first rows of `a` matter.
  /// A back end skips as much of the rest as it can. The later rows of `out` are then undefined. If `a` is transposed
  /// its rows are the depth, and the later rows of both `a` and `b` must be zeros.
  virtual void gemm(const GemmOperands<>& args, GemmOptions options) = 0;

  /// Rounds each row of the bf16 weight `in` to the back end's 8-bit format, with a scale that follows from the row's
  /// largest magnitude. `out` is [rows, quantized_cols(cols)], with its rows on 16-byte boundaries. It is called bf16,
  /// whatever its bytes mean, so that it can travel in one collective with a layer's other weights.
  ///
  /// With GemmOptions::quantized, `gemm` and `grouped_gemm` take such a matrix as `b`, and round each row of the bf16
  /// `a` likewise. Unless `b` is transposed its scales lie along the depth, so they multiply `a` before that is
  /// rounded. With `transpose_a`, both are bf16 and are rounded column by column. A value that is not finite makes its
  /// row or column of the result so too. There is no `live_rows`.
  virtual void quantize(const UnaryOperands<>& args) = 0;
  /// The inverse, as far as there is one.
  virtual void dequantize(const UnaryOperands<>& args) = 0;
  /// Throws, as those kernels do, if this device has no instructions for products in 8 bits.
  virtual void check_can_quantize() const = 0;

  /// Normalises each run of weight.cols elements: a whole row, or one head of it. With the optional `residual`, first
  /// writes total = x + residual and normalises that, as rounded. `inverse_rms` is f32 [rows, x.cols / weight.cols],
  /// and so is `means`, without which a run is not centred. `bias` is optional.
  virtual void layer_norm(const NormOperands<>& args, NormOptions options) = 0;
  /// `x` is what was normalised. `grad_x` (+) and `grad_weight` (+, either float type) are each optional.
  virtual void layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) = 0;

  /// Rotates elements i and i + D/2 of each head of D = table.cols elements. A row of the f32 `table` holds D/2
  /// cosines, then D/2 sines. `out` may be the same view as `x`. The optional `positions` (i32 [rows, 1]) picks each
  /// row's angles. One that is outside the table is an Error on the CPU, and gives NaN on CUDA.
  virtual void rope(const RopeOperands<>& args, RopeOptions options) = 0;

  /// q and out are [tokens, heads * head_dim]; k and v are [tokens, kv_heads * head_dim]. With the optional
  /// `rope_table` ([seq, head_dim]), q and k are rotated on the way in. `log_sum_exp` is tokens * heads contiguous
  /// floats in an order of the back end's choosing. Memory is linear in seq.
  ///
  /// Three optional i32 operands narrow the keys that a query sees. `first_key` and `end_key` are [sequences, seq] or
  /// [sequences, 1], and may hold any values. `positions` ([tokens, 1]) is each token's index in its document: a query
  /// sees only its own document, and the rotation reads it as `rope` does. A query that sees no key gives zeros.
  /// `rope_table` and `positions` need as many keys as queries.
  virtual void attention(const AttentionOperands<>& args, AttentionOptions options) = 0;
  /// Writes all three gradients, with zeros for KV heads that no query head here reads.
  virtual void attention_backward(const AttentionBackwardOperands<>& args, AttentionOptions options) = 0;

  /// Row r of `out` is the row of `table` for ids[r] (i32 [rows, 1]), or zeros if another shard holds it.
  virtual void embedding(const EmbeddingOperands<>& args, VocabularyShard shard) = 0;
  /// `grad_table` (+) is f32.
  virtual void embedding_backward(const EmbeddingBackwardOperands<>& args, VocabularyShard shard) = 0;

  /// Moves the `count` targets that are not negative to the front of `packed`, in order, and the rest behind them.
  /// `sources` is the row that each came from, and `places` the row that each went to. For a negative target both are
  /// targets.rows, for which `embedding` gives zeros. All are i32: `count` is [1, 1], and the others [rows, 1].
  virtual void pack_targets(const PackTargetsOperands<>& args) = 0;

  /// A row of `statistics` (f32 [rows, 3]) is this shard's largest logit (-inf if it has none), its sum of
  /// exp(logit - largest), and the target's logit (0 if it isn't here). `targets` is i32 [rows, 1]; if one is negative,
  /// its logits are not read and its statistics are undefined.
  virtual void logit_statistics(const LogitStatisticsOperands<>& args, VocabularyShard shard) = 0;
  /// From every shard's statistics ([shards * rows, 3], shard by shard), writes `losses` (f32 [rows, 1]) and, if it is
  /// present, grad_logits = grad_loss * (softmax - one hot), which may be the same view as `logits`. `grad_loss` is
  /// f32, with one value for each row or one for all. Both results are zero for an ignored target. If `statistics` is
  /// absent, `logits` must be the whole vocabulary, and the kernel finds the statistics itself while it has each row at
  /// hand.
  virtual void cross_entropy(const CrossEntropyOperands<>& args, VocabularyShard shard) = 0;

  /// Fills the f32 `out` from a normal distribution.
  virtual void random_normal(const OutputOperands<>& args, RandomOptions options) = 0;

  /// Fills `out` with the bits of the elements that `strides` picks, counting in memory from the first of `in`. The two
  /// have one type, which may be i32. It transposes and broadcasts.
  virtual void gather(const UnaryOperands<>& args, Strides strides) = 0;

  /// out (+) = x * mask / (1 - probability). An element's mask is a function of `counter` (two f32 digits), the site,
  /// its sample's number in `samples` (f32 [1, samples]) and its place in that sample alone.
  virtual void dropout(const DropoutOperands<>& args, DropoutOptions options) = 0;

  /// Element i of `out`, in row-major order, is start + i * step, worked out in fp64.
  virtual void arange(const OutputOperands<>& args, ArangeOptions options) = 0;

  /// out[b, p, i] = in[b, index[b, p, i], i], or zero if another shard holds it. `in` and `out` have one type.
  virtual void take_along(const IndexedOperands<>& args, IndexedDimension dim) = 0;
  /// out[b, index[b, p, i], i] += in[b, p, i] in the order of p, unless another shard holds it. It always accumulates.
  /// `out` is f32, or i32 if `in` is.
  virtual void add_along(const IndexedOperands<>& args, IndexedDimension dim) = 0;

  /// Writes the indices of the indices.cols largest (or smallest) elements of each row of `in`, the best first. NaN is
  /// the largest of all, and among equals the lower index comes first. The optional `labels` replace the columns'
  /// indices. The optional `keys` get integers that are larger for better elements, so that a further call can take
  /// the keys and indices of several as its `in` and `labels`. A row that is too short is padded with losers.
  virtual void topk(const TopkOperands<>& args, TopkOptions options) = 0;

  // A mixture of experts. Each choice that a token makes of one of this rank's G experts becomes a row, and expert g
  // has the rows from offsets[g] to offsets[g + 1]. `offsets` is i32 [1, G + 1], and G may be 0. The kernels after the
  // sort each work on one piece of those rows. A piece's rows from offsets[G] on are dead: no kernel reads or writes
  // them.

  /// A stable sort of the pairs of a token t and a slot j by their `choices` ([tokens, k]). `sources` ([tokens * k, 1])
  /// gets each live row's t * k + j. `places` ([tokens, k]) gets each pair's row, or -1 if its choice is negative or
  /// another shard holds its expert. All are i32.
  virtual void sort_by_expert(const SortByExpertOperands<>& args, ExpertShard shard) = 0;

  /// A GEMM for each expert. `a` and `out` (+) are pieces, `b` is G matrices stacked by rows, and each row of `a` is
  /// multiplied by op(b) of its expert. With `transpose_a`, which excludes `transpose_b`, `a` and `b` are the pieces
  /// and `out` (+) is the stack: each expert gets aᵀ b over its own rows. `out` may be f32 when the rest is bf16.
  virtual void grouped_gemm(const GroupedGemmOperands<>& args, GemmOptions options) = 0;

  /// Each row of the piece `out` is its token's row of `x`.
  virtual void dispatch(const DispatchOperands<>& args, ExpertPiece piece) = 0;
  /// A token's row of `out` (+) is the sum, in the order of its slots, of those of its rows that are in the piece
  /// `rows`. `out` may be f32 when `rows` is bf16.
  virtual void combine(const CombineOperands<>& args, ExpertPiece piece) = 0;

  /// out = SwiGlu(gate, up) * weight on a piece. A row's weight is that of its pair in `weights` (f32 [tokens, k]).
  virtual void expert_swiglu(const ExpertSwiGluOperands<>& args, ExpertPiece piece) = 0;
  /// `grad_gate` and `grad_up` may be the same views as `gate` and `up`. Of the optional `grad_weights` (f32
  /// [tokens, k]), it writes only the pairs that are in the piece. The optional `out` gets the forward result again,
  /// and may be the same view as `grad_out`.
  virtual void expert_swiglu_backward(const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece) = 0;

  // Pairs of the kernels above, which a back end may run as one. What passes between the two is rounded to the compute
  // type, unless a kernel says otherwise. No output accumulates or overlaps an input.

  /// out = (x weightᵀ + bias) + residual. cuBLASLt doesn't round before it adds the residual.
  void linear_add(const LinearAddOperands<>& args);
  /// gate_up = x weightsᵀ + biases, whose left half is the gate and right half is up; out = SwiGlu(gate, up).
  void linear_swiglu(const LinearSwiGluOperands<>& args);
  /// grad_gate, grad_up = SwiGluBackward(grad_out weight, gate, up), where `weight` is that of the layer after SwiGlu.
  void linear_swiglu_backward(const LinearSwiGluBackwardOperands<>& args);

  // A back end that has several kernels for a call checks them, and chooses one, when it first meets the call's shapes.
  // With these two functions, ranks do so ahead of time and agree on the outcome.

  /// Has the kernel calls that `calls` makes choose their kernels, without running or touching their operands' memory.
  /// Returns this rank's findings, or nothing if the back end has no choices to make.
  virtual std::optional<std::string> rehearse(const std::function<void()>& /*calls*/) { return std::nullopt; }
  /// Takes on the findings of all ranks, in rank order. Returns, on all alike, whether they must rehearse again.
  virtual bool adopt(std::span<const std::string> /*findings*/) { return false; }

 protected:
  /// By default it makes the two calls.
  virtual void fused_gemm(const FusedGemm& call);
};

enum class LinearKernels { automatic, custom, cublas };

struct KernelOptions {
  int threads = 0;                                  ///< CPU threads for each rank; 0 shares out the cores.
  LinearKernels linear = LinearKernels::automatic;  ///< On CUDA, whose GEMM runs.
  /// On CUDA, gives the same bits from every run: no kernel is chosen by timing, and none sums in a varying order.
  bool deterministic = false;
  bool spin = false;  ///< Idle CPU threads may poll; `launch` sets it if each thread has a core.
  bool cudnn = true;  ///< On CUDA, whether attention in bf16 runs on cuDNN rather than on our own kernels.
  /// On CUDA, whether each new shape of matrix product or attention is first checked against an independent path.
  bool self_check = true;
};

/// The kernels of `device`'s kind. `options.threads` must be at least 1.
std::unique_ptr<Kernels> make_kernels(Device& device, const KernelOptions& options);

}  // namespace weft
