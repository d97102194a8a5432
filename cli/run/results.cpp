#include "weft/cli/run/results.h"

#include <random>

#include "weft/analysis/trace.h"
#include "weft/cli/model_source.h"
#include "weft/cli/run/progress.h"
#include "weft/cli/run/run_file.h"
#include "weft/models/config_json.h"
#include "weft/train/io/checksum.h"

namespace weft::cli {

using namespace detail;

namespace {

/// A run with a folder is that folder. One without is what it computes, so the same command is the same run.
std::string run_id(const RunSetup& setup, const Course& course) {
  if (!setup.options.out.empty()) {
    const std::string saved = RunFile::read(setup.options.out).value_or(RunFile{}).id;
    std::random_device random;
    return saved.empty() ? fmt::format("{:08x}{:08x}", random(), random()) : saved;
  }
  StringMap recipe = run_attributes(setup, course);
  recipe.erase("mesh");
  Checksum checksum;
  checksum.add(setup.source.config.to_json(setup.dtype));
  checksum.add(fmt::format("{} {} {} {}", course.steps, setup.options.epochs.has_value(), setup.options.parent,
                           setup.options.skip_batches));
  for (const auto& [key, value] : recipe) checksum.add(key).add(value);
  return checksum.hex();
}

std::vector<NamedPath> inputs_of(const RunSetup& setup) {
  const TrainOptions& options = setup.options;
  std::vector<NamedPath> inputs = data_inputs(options.data, options.validation);
  if (!names_preset(options.model)) inputs.push_back({"--model", options.model});
  if (!options.adapter.empty()) inputs.push_back({"--adapter", options.adapter});
  if (!options.tokenizer.empty()) inputs.push_back({"--tokenizer", options.tokenizer});
  if (!options.chat_template.empty()) inputs.push_back({"--chat-template", options.chat_template});
  for (const std::string& path : options.config) inputs.push_back({"--config", path});
  return inputs;
}

bool belongs_to_a_run(const std::string& name) {
  return names_checkpoint(name) || name == RunFile::kName || name == Claim::kLockName || name == Manifest::kFileName;
}

/// Whether a command whose --out holds no checkpoint starts that folder's run again, rather than another in its place.
bool starts_again(const RunSetup& setup, const Course& course) {
  if (setup.options.inherited.contains("model")) return true;
  const std::optional<RunFile> file = RunFile::read(setup.options.out);
  return file && file->options == setup.resolved_options(course);
}

}  // namespace

Results::Results(const RunSetup& setup, const Course& course, const std::optional<Checkpoint>& resumed, int64_t step,
                 const Saver& saver, Console& console)
    : setup_(setup),
      course_(course),
      id_(run_id(setup, course)),
      files_(resumed && !setup.options.trains() ? resumed->attachments() : setup.source.files),
      outputs_(inputs_of(setup)) {
  const TrainOptions& options = setup.options;
  if (!options.out.empty()) {
    outputs_.admit({"--out", options.out}, Claim::Kind::folder, belongs_to_a_run);
    outputs_.reserve({"--out", options.out}, saver.bytes_needed({step + 1, std::max(step, course.steps) + 1}));
  }
  exports_ = !options.export_folder.empty();
  if (exports_ && options.inherited.contains("export") && step >= course.steps) {
    // A run that has ended exports again only if it was cut short before it could.
    const std::optional<ExportMark> mark = mark_in(options.export_folder);
    exports_ = !mark || mark->run != id_ || mark->step < step;
  }
  if (exports_) {
    ExportRights rights{.overwrite = options.overwrite};
    if (resumed || options.out.empty() || starts_again(setup, course)) rights.own = {id_, std::max(step, course.steps)};
    if (resumed) rights.weights = resumed->tensors();
    claim_export(outputs_, {"--export", options.export_folder}, export_contents(step), rights);
  }
  logs_.emplace(options, id_, step, outputs_, console);
  if (!options.trace.empty()) {
    outputs_.claim({"--trace", options.trace}, Claim::Kind::file);
    check(!is_stream(options.trace), "--trace takes an ordinary file, and {} is a pipe or device.", options.trace);
    check_holds_own_kind({"--trace", options.trace}, Timeline::kJsonStart);
  }
}

void Results::write_run_file(const std::string& folder) const {
  RunFile{id_, setup_.resolved_options(course_)}.write(folder);
}

ExportContents Results::export_contents(int64_t step) const {
  ExportContents contents(setup_.source, setup_.tuning, setup_.options.merge, setup_.dtype);
  contents.files = files_;
  contents.mark = {id_, step};
  return contents;
}

}  // namespace weft::cli
