#include "weft/cli/run/exports.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "weft/cli/model_source.h"
#include "weft/cli/run/health.h"
#include "weft/cli/run/run_file.h"
#include "weft/models/config_json.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr const char* kMarkKey = "weft_run";

/// Compares the first row of every tensor. It does so in bf16, since the export may be in either type.
bool holds_weights_of(const std::string& folder, const ModelConfig& config, const TensorStore& weights) try {
  const TensorStore exported = open_model_weights(folder, config);
  return std::ranges::all_of(config.tensors(DType::bf16), [&](const TensorSpec& tensor) {
    weights.require(tensor);
    Region row = whole_region(tensor.shape);
    if (row.size() > 1) row[0] = {0, 1};
    std::vector<std::byte> ours(product(shape_of(row)) * size_of(DType::bf16)), theirs(ours.size());
    weights.read(tensor.name, row, ours.data(), DType::bf16);
    exported.read(tensor.name, row, theirs.data(), DType::bf16);
    return ours == theirs;
  });
} catch (const Error&) {
  return false;
}

void check_may_replace(const std::string& folder, const ModelConfig& config, const ExportRights& rights) {
  if (!is_file(folder + "/" + kConfigFile)) return;
  if (const std::optional<ExportMark> mark = mark_in(folder);
      mark && !mark->run.empty() && mark->run == rights.own.run) {
    check(mark->step <= rights.own.step,
          "{} holds step {} of this run, and the export would put step {} in its place. Choose another folder, or give "
          "--overwrite to replace it.",
          folder, mark->step, rights.own.step);
    return;
  }
  check(rights.weights && holds_weights_of(folder, config, *rights.weights),
        "{} holds a model that another run exported. Choose another folder, or give --overwrite to replace it.",
        folder);
}

}  // namespace

std::optional<ExportMark> mark_in(const std::string& folder) {
  const std::string path = folder + "/" + kConfigFile;
  if (!is_file(path)) return std::nullopt;
  const JsonField mark = JsonField::parse(read_file(path, kMaxConfigBytes), path)[kMarkKey];
  if (!mark) return std::nullopt;
  return ExportMark{mark["id"].string(),
                    JsonField::parse(mark["step"].string(), "the step in " + path).integer(0, INT64_MAX)};
}

void claim_export(Outputs& outputs, const NamedPath& folder, const ModelConfig& config, DType dtype,
                  const StringMap& files, const ExportRights& rights) {
  outputs.claim(folder, Claim::Kind::folder, matters_to_an_export);
  prepare_export_folder(folder.path);
  if (!rights.overwrite) {
    check_may_replace(folder.path, config, rights);
    const std::vector<std::string> names = users_files_replaced(folder.path, files);
    check(names.empty(),
          "the export would replace files in {} that weft didn't write as they are: {}. Move them away, choose another "
          "folder, or give --overwrite.",
          folder.path, fmt::format("{}", fmt::join(names, ", ")));
  }
  outputs.reserve(folder, config.parameter_count() * size_of(dtype));
}

ExportOptions marked_export(DType dtype, StringMap files, const ExportMark& mark) {
  std::string& config = files.at(kConfigFile);
  config = with_config_map(config, kMarkKey, {{"id", mark.run}, {"step", std::to_string(mark.step)}});
  return {.dtype = dtype, .files = std::move(files)};
}

void export_checkpoint(const std::string& path, const std::string& folder, std::optional<DType> dtype, bool overwrite) {
  const Checkpoint checkpoint = open_checkpoint(path, report_damage);
  const ModelSource model = model_in(checkpoint);
  if (!dtype) dtype = checkpoint.attribute("dtype") == name_of(DType::f32) ? DType::f32 : DType::bf16;
  RunFile run = RunFile::read(resolved_path(checkpoint.folder() + "/..")).value_or(RunFile{});
  const ExportMark mark{run.id, checkpoint.step()};
  const Standing standing = checkpoint.manifest().standing();
  check(standing == Standing::good || is_checkpoint(path) ||
            !Health(model.config.vocab_size, checkpoint.attribute("health")).has_exploded(),
        "the loss had blown up, and not recovered, by {}. Name an earlier checkpoint, or name that one to export it "
        "anyway.",
        checkpoint.folder());

  Outputs outputs(data_inputs(run.options["data"], run.options["validation"]));
  claim_export(outputs, {"the export", folder}, model.config, *dtype, model.files,
               {.overwrite = overwrite, .own = mark, .weights = model.weights});
  export_model(model.config, *model.weights, folder, marked_export(*dtype, model.files, mark));
  fmt::print("Exported step {} to {} in {}.\n", checkpoint.step(), folder, name_of(*dtype));
  if (const auto& reason = model.config.export_problem) fmt::print(stderr, "weft: warning: {}.\n", *reason);
}

}  // namespace weft::cli
