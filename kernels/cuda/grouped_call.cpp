#include "weft/kernels/cuda/grouped_call.h"

#include <cmath>

#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/experts.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

class GroupedCall final : public Call {
 public:
  GroupedCall(const GroupedGemmOperands<>& args, GemmOptions options) : args_(args), options_(options) {}

  std::string describe() const override {
    return fmt::format("grouped_gemm({} groups, a {}{}, b {}{}, out {})", groups(), cuda::describe(args_.a),
                       options_.transpose_a ? " transposed" : "", cuda::describe(args_.b),
                       options_.transpose_b ? " transposed" : "", cuda::describe(args_.out));
  }

  std::vector<Source> candidates(Queue /*queue*/, bool /*checked*/) const override { return {}; }
  std::string refusal(Queue /*queue*/, Source /*source*/) const override { return {}; }
  void launch(Queue queue, Source /*source*/, int* /*stalled*/) const override { grouped_gemm(queue, args_, options_); }

  std::unique_ptr<Call> stage(Queue queue, Trial& trial) const override {
    if (args_.a.size() == 0) return nullptr;
    GroupedGemmOperands<> args = args_;
    GemmOptions options = options_;
    options.first_row = 0;
    trial.relocate({&args.a, &args.b, &args.out});

    const std::vector<int32_t> offsets = trial_offsets(groups(), args.a.rows);
    args.offsets = trial.upload(1, groups() + 1, offsets);
    const int64_t depth = options.transpose_a ? args.a.rows - offsets[groups() - 1] : args.a.cols;
    trial.randomize(args.a);
    trial.randomize(args.b, 1 / std::sqrt(static_cast<float>(depth)));
    trial.reset(args.out);
    expect_groups(queue, trial, args, {}, offsets, options, Trial::for_product(args.out.dtype, depth));
    return std::make_unique<GroupedCall>(args, options);
  }

 private:
  int groups() const { return static_cast<int>(args_.offsets.cols - 1); }

  GroupedGemmOperands<> args_;
  GemmOptions options_;
};

}  // namespace

std::vector<int32_t> trial_offsets(int groups, int64_t rows) {
  std::vector<int32_t> offsets(groups + 1);
  for (int64_t group = 0; group <= groups; ++group)
    offsets[group] = static_cast<int32_t>(rows * group / groups * group / groups);
  return offsets;
}

void expect_groups(Queue queue, Trial& trial, const GroupedGemmOperands<>& args, const View& bias,
                   std::span<const int32_t> offsets, GemmOptions options, Trial::Tolerance tolerance) {
  const int last = static_cast<int>(offsets.size()) - 2;
  for (const int group : std::set{last / 2, last}) {
    GemmOperands<> own = formulas::gemm_of_group(args, options, group, offsets[group], offsets[group + 1]);
    if (own.out.rows == 0) continue;
    own.bias = bias;
    const RowSample rows = RowSample::spread_over(own.out.rows);
    gemm_on_rows(queue, own, options, rows);
    trial.expect("the result", args.out, rows.of(own.out), trial.copy_as_f32(rows.of(own.out)), tolerance);
  }
}

void run_grouped_gemm(Selector& selector, Queue queue, const GroupedGemmOperands<>& args, GemmOptions options) {
  if (args.out.size() > 0 && args.offsets.cols > 1) selector.run(queue, GroupedCall(args, options));
}

}  // namespace weft::detail::cuda
