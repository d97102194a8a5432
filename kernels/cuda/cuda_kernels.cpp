#include "weft/kernels/cuda/cuda_kernels.h"

#include "weft/kernels/cuda/attention_call.h"
#include "weft/kernels/cuda/fp8_call.h"
#include "weft/kernels/cuda/grouped_call.h"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/linear_call.h"

namespace weft::detail {
namespace {

/// Matrix products and attention go through a Selector. Everything else has one kernel, our own.
class CudaKernels final : public Kernels {
 public:
  CudaKernels(Device& device, const KernelOptions& options)
      : workspace_(device), selector_(workspace_, options), linear_(options.linear) {
    if (linear_ != LinearKernels::custom) cublas_ = std::make_unique<cuda::CublasGemm>();
    if (options.cudnn) cudnn_ = cuda::make_cudnn_attention(options.deterministic);
  }

  void map(const Formula& formula, std::span<const View> operands) override { run(cuda::map, formula, operands); }

  void sum(const UnaryOperands<>& args, SumOptions options) override { run(cuda::sum, args, options); }

  void count(const UnaryOperands<>& args, CountOptions options) override { run(cuda::count, args, options); }

  void gemm(const GemmOperands<>& args, GemmOptions options) override {
    if (options.quantized) return cuda::run_fp8_gemm(selector_, queue(), cublas_.get(), args, {}, options);
    fused_gemm({args, options});
  }

  void quantize(const UnaryOperands<>& args) override {
    cuda::check_has_fp8();
    run(cuda::quantize, args);
  }

  void dequantize(const UnaryOperands<>& args) override { run(cuda::dequantize, args); }

  void check_can_quantize() const override { cuda::check_has_fp8(); }

  void layer_norm(const NormOperands<>& args, NormOptions options) override { run(cuda::layer_norm, args, options); }

  void layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) override {
    run(cuda::layer_norm_backward, args, options);
  }

  void rope(const RopeOperands<>& args, RopeOptions options) override { run(cuda::rope, args, options); }

  void attention(const AttentionOperands<>& args, AttentionOptions options) override {
    if (args.q.size() == 0) return;
    const cuda::Attention operands{.q = args.q,
                                   .k = args.k,
                                   .v = args.v,
                                   .out = args.out,
                                   .log_sum_exp = args.log_sum_exp.row<float>(0),
                                   .options = options,
                                   .limits = {args.first_key, args.end_key, args.positions}};
    cuda::run_attention(selector_, queue(), cudnn_.get(), operands, args.rope_table);
  }

  void attention_backward(const AttentionBackwardOperands<>& args, AttentionOptions options) override {
    if (args.q.rows == 0) return;
    const cuda::Attention operands{.q = args.q,
                                   .k = args.k,
                                   .v = args.v,
                                   .out = args.out,
                                   .log_sum_exp = args.log_sum_exp.row<float>(0),
                                   .options = options,
                                   .limits = {args.first_key, args.end_key, args.positions},
                                   .grad_out = args.grad_out,
                                   .grad_q = args.grad_q,
                                   .grad_k = args.grad_k,
                                   .grad_v = args.grad_v};
    cuda::run_attention(selector_, queue(), cudnn_.get(), operands, args.rope_table);
  }

  void embedding(const EmbeddingOperands<>& args, VocabularyShard shard) override { run(cuda::embedding, args, shard); }

  void embedding_backward(const EmbeddingBackwardOperands<>& args, VocabularyShard shard) override {
    run(cuda::embedding_backward, args, shard);
  }

  void pack_targets(const PackTargetsOperands<>& args) override { run(cuda::pack_targets, args); }

  void logit_statistics(const LogitStatisticsOperands<>& args, VocabularyShard shard) override {
    run(cuda::logit_statistics, args, shard);
  }

  void cross_entropy(const CrossEntropyOperands<>& args, VocabularyShard shard) override {
    run(cuda::cross_entropy, args, shard);
  }

  void random_normal(const OutputOperands<>& args, RandomOptions options) override {
    run(cuda::random_normal, args, options);
  }

  void gather(const UnaryOperands<>& args, Strides strides) override { run(cuda::gather, args, strides); }

  void dropout(const DropoutOperands<>& args, DropoutOptions options) override { run(cuda::dropout, args, options); }

  void arange(const OutputOperands<>& args, ArangeOptions options) override { run(cuda::arange, args, options); }

  void take_along(const IndexedOperands<>& args, IndexedDimension dim) override { run(cuda::take_along, args, dim); }

  void add_along(const IndexedOperands<>& args, IndexedDimension dim) override { run(cuda::add_along, args, dim); }

  void topk(const TopkOperands<>& args, TopkOptions options) override { run(cuda::topk, args, options); }

  void sort_by_expert(const SortByExpertOperands<>& args, ExpertShard shard) override {
    run(cuda::sort_by_expert, args, shard);
  }

  void grouped_gemm(const GroupedGemmOperands<>& args, GemmOptions options) override {
    if (!options.quantized) return cuda::run_grouped_gemm(selector_, queue(), args, options);
    cuda::run_fp8_gemm(selector_, queue(), nullptr, {.a = args.a, .b = args.b, .out = args.out}, args.offsets, options);
  }

  void dispatch(const DispatchOperands<>& args, ExpertPiece piece) override { run(cuda::dispatch, args, piece); }

  void combine(const CombineOperands<>& args, ExpertPiece piece) override { run(cuda::combine, args, piece); }

  void expert_swiglu(const ExpertSwiGluOperands<>& args, ExpertPiece piece) override {
    run(cuda::expert_swiglu, args, piece);
  }

  void expert_swiglu_backward(const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece) override {
    run(cuda::expert_swiglu_backward, args, piece);
  }

  std::optional<std::string> rehearse(const std::function<void()>& calls) override { return selector_.rehearse(calls); }

  bool adopt(std::span<const std::string> findings) override { return selector_.adopt(findings); }

 private:
  void fused_gemm(const FusedGemm& call) override {
    cuda::run_linear(selector_, queue(), cublas_.get(), linear_, call);
  }

  cuda::Queue queue() { return cuda::Queue(workspace_); }

  template <class Launcher, class... Arguments>
  void run(Launcher launcher, const Arguments&... arguments) {
    if (!selector_.rehearsing()) launcher(queue(), arguments...);
  }

  cuda::Workspace workspace_;
  cuda::Selector selector_;
  LinearKernels linear_;
  std::unique_ptr<cuda::CublasGemm> cublas_;
  std::unique_ptr<cuda::CudnnAttention> cudnn_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(Device& device, const KernelOptions& options) {
  return std::make_unique<CudaKernels>(device, options);
}

}  // namespace weft::detail
