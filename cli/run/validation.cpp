#include "weft/cli/run/validation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "weft/models/parallelize.h"
#include "weft/runtime/words.h"

namespace weft::cli {
namespace {

struct Score {
  std::string name;
  double sum = 0;
  int64_t tokens = 0;

  void add(const StepResult& result) {
    sum += result.loss * static_cast<double>(result.count);
    tokens += result.count;
  }
};

}  // namespace

void check_validation_tokens(const RunSetup& setup) {
  std::vector<int32_t> tokens(1 << 16);
  for (const DataSet& set : setup.validation) {
    for (int64_t first = 0; first < set.tokens.size(); first += std::ssize(tokens)) {
      set.tokens.read(first, std::span(tokens).first(std::min(std::ssize(tokens), set.tokens.size() - first)));
    }
  }
}

void validate(const RunSetup& setup, const DeviceMesh& mesh, Trainer& trainer, Interruptions& interruptions,
              Console& console, Record& record) {
  if (setup.validation.empty()) return;
  TokenLoaderOptions in_order = setup.loader_options();
  in_order.shuffle = false;
  std::vector<Score> scores(1);  // The first is that of all the sets.
  for (const DataSet& set : setup.validation) {
    TokenLoader loader(set.tokens, data_mesh(mesh), in_order);
    Score score{set.name};
    while (loader.position() < loader.samples()) {
      const Batch* batch = nullptr;
      if (!interruptions.allow([&] { batch = &loader.next_in_epoch(); })) return;
      const StepResult result = trainer.evaluate(*batch);
      score.add(result);
      scores[0].add(result);
    }
    if (!set.name.empty()) scores.push_back(score);
  }

  for (const auto& [name, sum, tokens] : scores) {
    const double loss = sum / static_cast<double>(tokens);
    const std::string suffix = name.empty() ? "" : "/" + name;
    record.values.insert(record.values.end(), {{"validation_loss" + suffix, loss},
                                               {"validation_perplexity" + suffix, std::exp(loss)},
                                               {"validation_tokens" + suffix, static_cast<double>(tokens)}});
    console.say(fmt::format("step {}  validation loss {:.6f}  perplexity {:.3f}  over {}{}", record.step, loss,
                            std::exp(loss), detail::counted(tokens, "token"), name.empty() ? "" : " of " + name));
  }
}

}  // namespace weft::cli
