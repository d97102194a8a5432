#include "weft/cli/verify_command.h"

#include "weft/analysis/verify.h"
#include "weft/cli/commands.h"
#include "weft/cli/plan_command.h"
#include "weft/models/parallelize.h"
#include "weft/runtime/error.h"
#include "weft/train/memory_check.h"

namespace weft::cli {

using namespace detail;

namespace {

/// The same on every mesh, and spread over the whole vocabulary.
Batch made_up_batch(const RunSetup& setup, const DeviceMesh& data) {
  const int64_t seq = setup.options.seq;
  Batch batch = zero_batch(data, setup.options.batch, seq);
  const Range rows = batch.tokens.local_range(0);
  std::vector<int32_t> ids(rows.size() * seq + 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    const uint64_t mixed = (rows.begin * seq + i + 1) * 0x9e3779b97f4a7c15;
    ids[i] = static_cast<int32_t>((mixed >> 32) % setup.source.config.vocab_size);
  }
  batch.tokens.to_local().set_values(std::span(ids).first(ids.size() - 1));
  batch.targets.to_local().set_values(std::span(ids).subspan(1));
  return batch;
}

}  // namespace

void verify(const TrainOptions& options, std::optional<double> tolerance) {
  const RunSetup setup(options);
  const Workload dry = dry_workloads(setup)(choice_of(setup));
  const auto workload = [&](const DeviceMesh& mesh, const StepFunction& step) {
    const RankPlan planned = plan_rank(mesh.shape(), mesh.rank(), dry, Platform::of(mesh));
    if (const auto shortfall = find_shortfall(mesh, planned.memory.total())) {
      fail("{} The whole model must fit on one device too: verify fewer layers, a smaller --batch or a shorter --seq.",
           describe(*shortfall, fmt::format("the step on {}", to_string(mesh.shape()))));
    }
    RankTrainer rank(setup, mesh);
    if (setup.data.empty()) return step(rank.trainer, made_up_batch(setup, data_mesh(mesh)));
    step(rank.trainer, TokenLoader(setup.mix(), data_mesh(mesh), setup.loader_options()).next());
  };
  const Verdict verdict = verify_step(setup.mesh, workload, {setup.launch, tolerance});
  std::string text = verdict.reports ? to_string(verdict) : "";
  if (verdict.agrees()) return fmt::print("{}", text);
  throw Exit(1, text.substr(0, text.rfind('\n')));
}

}  // namespace weft::cli
