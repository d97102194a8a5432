#include "weft/cli/model_source.h"

#include <set>

#include "weft/models/config_json.h"
#include "weft/models/presets.h"

namespace weft::cli {

using namespace detail;

bool names_preset(const std::string& name) {
  return preset_config_json(name) && !is_file(name) && !is_file(name + "/" + kConfigFile);
}

ModelSource model_in(const Checkpoint& checkpoint) {
  ModelSource source{.files = checkpoint.attachments(), .weights = checkpoint.tensors()};
  check(source.files.contains(kConfigFile), "{} has no {}, so it is not of a model from `weft train`.",
        checkpoint.folder(), kConfigFile);
  source.config = ModelConfig::parse(source.files.at(kConfigFile), checkpoint.folder() + "/" + kConfigFile);
  std::set<std::string> parameters;
  for (const TensorSpec& tensor : source.config.tensors()) parameters.insert(tensor.name);
  for (const std::string& name : source.weights->names()) {
    if (!parameters.contains(name)) source.weights->erase(name);
  }
  return source;
}

std::optional<Checkpoint> checkpoint_named_by(const std::string& model) {
  if (names_preset(model) || !is_folder(model)) return std::nullopt;
  const bool is_run = !is_file(model + "/" + kConfigFile) && !checkpoint_steps(model).empty();
  return is_run || is_checkpoint(model) ? std::optional(open_checkpoint(model, report_damage)) : std::nullopt;
}

void report_damage(const std::string& folder, const std::string& reason) {
  std::fprintf(stderr, "weft: passing over %s, which is damaged: %s\n", folder.c_str(), reason.c_str());
}

}  // namespace weft::cli
