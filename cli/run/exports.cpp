#include "weft/cli/run/exports.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "weft/cli/model_source.h"
#include "weft/cli/run/health.h"
#include "weft/cli/run/run_file.h"

namespace weft::cli {

using namespace detail;

namespace {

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

void check_may_replace(const std::string& folder, const ExportContents& contents, const ExportRights& rights) {
  if (!is_file(folder + "/" + kConfigFile) && !is_file(folder + "/" + kAdapterWeightsFile)) return;
  if (const std::optional<ExportMark> mark = mark_in(folder);
      mark && !mark->run.empty() && mark->run == rights.own.run) {
    check(mark->step <= rights.own.step,
          "{} holds step {} of this run, and the export would put step {} in its place. Choose another folder, or give "
          "--overwrite to replace it.",
          folder, mark->step, rights.own.step);
    return;
  }
  check(rights.weights && !contents.tuning.adapter && holds_weights_of(folder, contents.config, *rights.weights),
        "{} holds {} that another run exported. Choose another folder, or give --overwrite to replace it.", folder,
        is_file(folder + "/" + kConfigFile) ? "a model" : "an adapter");
}

}  // namespace

void claim_export(Outputs& outputs, const NamedPath& folder, const ExportContents& contents,
                  const ExportRights& rights) {
  outputs.claim(folder, Claim::Kind::folder, matters_to_an_export);
  contents.prepare(folder.path);
  if (!rights.overwrite) {
    check_may_replace(folder.path, contents, rights);
    const std::vector<std::string> names = users_files_replaced(folder.path, contents.files);
    check(names.empty(),
          "the export would replace files in {} that weft didn't write as they are: {}. Move them away, choose another "
          "folder, or give --overwrite.",
          folder.path, fmt::format("{}", fmt::join(names, ", ")));
  }
  outputs.reserve(folder, contents.bytes());
}

void export_checkpoint(const ExportCommandOptions& options) {
  const std::string &path = options.checkpoint, &folder = options.folder;
  const Checkpoint checkpoint = open_checkpoint(path, report_damage);
  ModelSource model = model_in(checkpoint);
  Tuning tuning = tuning_in(checkpoint);
  count_work(tuning, model.config);
  check(options.model.empty() || !tuning.base.empty(), "{} holds its whole model; leave --model out.",
        checkpoint.folder());
  if (!options.model.empty()) tuning.base = resolved_path(options.model);
  if (!tuning.base.empty() && (options.merge || !tuning.adapter))
    model.weights = open_base(checkpoint, tuning.base, model.config);
  ExportContents contents(model, tuning, options.merge,
                          checkpoint.attribute("dtype") == name_of(DType::f32) ? DType::f32 : DType::bf16);
  contents.dtype = options.dtype.value_or(contents.dtype);
  RunFile run = RunFile::read(resolved_path(checkpoint.folder() + "/..")).value_or(RunFile{});
  contents.mark = {run.id, checkpoint.step()};
  const Standing standing = checkpoint.manifest().standing();
  check(standing == Standing::good || is_checkpoint(path) ||
            !Health(model.config.vocab_size, checkpoint.attribute("health")).has_exploded(),
        "the loss had blown up, and not recovered, by {}. Name an earlier checkpoint, or name that one to export it "
        "anyway.",
        checkpoint.folder());

  Outputs outputs(data_inputs(run.options["data"], run.options["validation"]));
  const TensorStore weights = checkpoint.tensors();
  claim_export(outputs, {"the export", folder}, contents,
               {.overwrite = options.overwrite, .own = contents.mark, .weights = weights});
  contents.write(weights, folder);
  fmt::print("Exported step {} to {} in {}.\n", checkpoint.step(), folder, name_of(contents.dtype));
  if (const auto& reason = model.config.export_problem) fmt::print(stderr, "weft: warning: {}.\n", *reason);
}

}  // namespace weft::cli
