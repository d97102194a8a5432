#include "tests/programs/program.h"

#include <fmt/ranges.h>

namespace weft::programs {

using namespace detail;

namespace {

std::string variable_names(const std::vector<int>& variables) {
  return variables.empty() ? "" : fmt::format("v{}", fmt::join(variables, ", v"));
}

std::string list_statement(const Statement& statement) {
  std::string text = statement.text;
  for (size_t at = 0; (at = text.find('$')) != std::string::npos;) {
    text.replace(at, 2, variable_names({statement.inputs[text[at + 1] - '0']}));
  }
  const std::string released = statement.released.empty() ? "" : "  // releases " + variable_names(statement.released);
  return fmt::format("  {} = {}{}\n", variable_names(statement.outputs), text, released);
}

std::string list_function(const Function& function) {
  std::string text = fmt::format("{}({}):\n", function.name, variable_names(function.inputs));
  for (const Statement& statement : function.statements) text += list_statement(statement);
  return text + fmt::format("  return {}\n", variable_names(function.outputs));
}

std::string list_actions(std::string_view title, const std::vector<Action>& actions) {
  std::string text = fmt::format("{}:\n", title);
  for (const Action& action : actions) text += fmt::format("  {}\n", action.text);
  return text;
}

std::string list_options(const Sgd& rule, const TrainerOptions& options) {
  const char* const async_tp = options.async_tp == AsyncTp::automatic ? "automatic"
                               : options.async_tp == AsyncTp::always  ? "always"
                                                                      : "never";
  std::string text = fmt::format(
      "options: {}, seed {}, micro_batch {}, reduce_every_micro_batch {}, async_tp {}, fuse {}, poison_memory {}\n"
      "Sgd: lr {}, momentum {}, weight_decay {}, clip {}",
      options.dtype == DType::f32 ? "f32" : "bf16", options.seed, options.micro_batch, options.reduce_every_micro_batch,
      async_tp, options.fuse ? fmt::to_string(*options.fuse) : "unset", options.poison_memory, rule.lr, rule.momentum,
      rule.weight_decay, options.optimizer.clip);
  for (const ParameterGroup& group : options.optimizer.groups) {
    text += fmt::format(", group \"{}\" with lr_scale {} and weight_decay {}", group.pattern, group.lr_scale,
                        group.weight_decay ? fmt::to_string(*group.weight_decay) : "unset");
  }
  return text + '\n';
}

std::string list_step(const Step& step) {
  const char* const kind = step.kind == Step::Kind::train      ? "train"
                           : step.kind == Step::Kind::evaluate ? "evaluate"
                                                               : "eager backward";
  return fmt::format("  {}{} on {} samples\n", step.freeze.empty() ? "" : "freeze " + step.freeze + ", then ", kind,
                     step.samples);
}

}  // namespace

std::string listing(const Program& program) {
  std::string text = fmt::format("mesh: {}, as {}\nbatch: sequences of {}, Shard(0, {}) on {}\n",
                                 to_string(program.mesh), program.on_processes ? "processes" : "threads", program.seq,
                                 program.batch_placement.grain, program.batch_axes);
  text += list_options(program.rule, program.options);
  text += list_actions("modules", program.construction) + list_actions("plan", program.plan);
  for (const Function& forward : program.forwards) text += list_function(forward);
  text += list_function(program.loss) + "steps:\n";
  for (const Step& step : program.steps) text += list_step(step);
  return text;
}

}  // namespace weft::programs
