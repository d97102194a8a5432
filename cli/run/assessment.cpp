#include "weft/cli/run/assessment.h"

#include <algorithm>

#include "weft/dtensor/quantized.h"
#include "weft/mesh/host_exchange.h"
#include "weft/models/parallelize.h"
#include "weft/train/shared_error.h"

namespace weft::cli {

using namespace detail;

namespace {

/// Weights that are large enough overflow the norms, whose outputs become zero, and then the loss looks no worse than a
/// fresh model's. The largest weights of published models are in the hundreds. An update that blows up moves every
/// weight alike, so the first few of each will do.
bool is_in_range(const StateDict::value_type& weight) {
  constexpr int64_t kSampled = 256;
  const Tensor local = weight.second.to_local();
  if (local.size() == 0 || quantized_behind(local)) return true;  // A weight in 8 bits is frozen.
  const std::vector<float> values = local.reshape({local.size()}).slice({0, std::min(kSampled, local.size())}).values();
  return std::ranges::all_of(values, [](float value) { return std::abs(value) < 1e4F; });
}

double loss_of(const StepResult& result) { return result.count > 0 ? result.loss : NAN; }

/// On a batch drawn from all over the data; NaN if that can't be read.
double loss_on_other_data(const RunSetup& setup, const DeviceMesh& mesh, Trainer& trainer) try {
  TokenLoaderOptions options = setup.loader_options();
  options.shuffle = true;
  ++options.seed;
  TokenLoader loader(setup.mix(), data_mesh(mesh), options);
  const Batch* batch = nullptr;
  share_errors(mesh, "reading a batch to check the weights on", [&] { batch = &loader.next(); });
  return loss_of(trainer.evaluate(*batch));
} catch (const SharedError&) {
  return NAN;
}

}  // namespace

Assessment assess_weights(const RunSetup& setup, const DeviceMesh& mesh, RankTrainer& rank, const Health& health,
                          const Batch& batch) {
  if (Poll(mesh, "checking the weights").any(!std::ranges::all_of(rank.model.state_dict(), is_in_range))) {
    return {Standing::blown_up, "they are huge or not finite", /*in_range=*/false};
  }
  double loss = loss_of(rank.trainer.evaluate(batch));
  // One hard batch mustn't condemn the weights.
  if (health.judge(loss) != Standing::good) loss = std::fmin(loss, loss_on_other_data(setup, mesh, rank.trainer));
  return {health.judge(loss), fmt::format("the loss is {:.4g}, where it had been {:.4g}", loss, health.best()),
          std::isfinite(loss)};
}

}  // namespace weft::cli
