#include "weft/cli/optimizer.h"

#include <map>

#include "weft/models/tensor_map.h"

namespace weft::cli {
namespace {

/// A projection's weight or one of its adapter's matrices. Biases, routers and stacks of experts are not.
bool is_projection_matrix(const std::string& name, const Shape& shape) {
  return shape.size() == 2 && (path_matches("**.*_proj.*", name) || path_matches("**.c_fc.*", name));
}

/// The projections that Hugging Face's files keep in one tensor, as GPT-2's do with Q, K and V.
std::vector<std::vector<std::string>> stored_together(const ModelConfig& config, const LanguageModel& model) {
  std::map<std::string, std::vector<std::string>> by_tensor;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.frozen() || !is_projection_matrix(name, parameter.shape())) continue;
    by_tensor[detail::hugging_face_name(config.definition(), name).name].push_back(name);
  }
  std::vector<std::vector<std::string>> lists;
  for (auto& [tensor, names] : by_tensor) {
    if (names.size() > 1) lists.push_back(std::move(names));
  }
  return lists;
}

}  // namespace

UpdateRule main_rule(const RunSetup& setup) {
  const TrainOptions& options = setup.options;
  return AdamW{.lr = setup.lr,
               .beta1 = options.betas[0],
               .beta2 = options.betas[1],
               .epsilon = options.eps,
               .weight_decay = options.weight_decay};
}

OptimizerOptions optimizer_options(const RunSetup& setup, const LanguageModel& model) {
  OptimizerOptions options{.clip = setup.options.clip > 0 ? setup.options.clip : INFINITY};
  if (setup.options.optimizer != OptimizerKind::muon) return options;
  const Muon muon{.lr = setup.lr,
                  .weight_decay = setup.options.weight_decay,
                  .joined = stored_together(setup.source.config, model)};
  options.groups.push_back({.pattern = "**", .rule = muon, .filter = is_projection_matrix});
  return options;
}

int64_t optimizer_bytes(const RunSetup& setup) {
  const std::unique_ptr<LanguageModel> model = setup.source.config.build();
  setup.tuning.apply(*model, setup.source.config);
  const UpdateRule rule = main_rule(setup);
  const OptimizerOptions options = optimizer_options(setup, *model);
  int64_t elements = 0;
  for (const Named<Parameter>& parameter : model->named_parameters()) {
    if (parameter.item.frozen()) continue;
    elements += std::ssize(detail::rule_for(parameter, rule, options).state_names()) * product(parameter.item.shape());
  }
  return elements * size_of(DType::f32);
}

}  // namespace weft::cli
