#include "weft/cli/train.h"

#include <atomic>

#include "weft/cli/commands.h"
#include "weft/cli/memory_check.h"
#include "weft/cli/run/rank_run.h"
#include "weft/cli/run/validation.h"
#include "weft/cli/stop_signals.h"
#include "weft/mesh/agreement.h"
#include "weft/mesh/axis_roles.h"

namespace weft::cli {

using namespace detail;

namespace {

/// What every process must have the same, a line for each thing. Files may lie in different places.
std::string describe_run(const RunSetup& setup) {
  const TrainOptions& options = setup.options;
  const Course course = setup.course_from(0, 0);
  std::string text = setup.source.config.to_json(setup.dtype);
  for (const auto& [key, value] : run_attributes(setup, course)) text += fmt::format("{} {}\n", key, value);
  text += fmt::format("merge {}\nbase {}\n", options.merge, !setup.tuning.base.empty());
  for (const DataSet& set : setup.validation) text += fmt::format("validation {} {}\n", set.name, set.fingerprint);
  return text + fmt::format(
                    "steps {}\nepochs {}\nmicro-batch {}\nvalidate-every {}\nout {}\nno-save {}\nsave-every {}\n"
                    "keep-every {}\nresume-from {}\nskip-batches {}\nexport {}\ntraced steps {}\n",
                    course.steps, options.epochs.value_or(0), options.micro_batch, options.validate_every,
                    !options.out.empty(), options.no_save, to_string(options.save_every), options.keep_every,
                    !options.parent.empty(), options.skip_batches, !options.export_folder.empty(),
                    options.profile || !options.trace.empty() ? options.trace_steps : 0);
}

}  // namespace

void train(const TrainOptions& options) {
  check(!options.data.empty() || !options.trains(), "give the files to train on with --data.");
  const int stages = size_of_axis(options.mesh, kPipelineAxis);
  check(options.cuts.empty() || std::ssize(options.cuts) + 1 == stages,
        "--cuts makes {} stages, and the pp axis of the mesh {} has {}.", options.cuts.size() + 1,
        to_string(options.mesh), stages);
  RunSetup setup(options);
  // With nothing else to do, a run of no steps scores its data.
  if (!options.trains() && setup.validation.empty() && options.out.empty() && options.export_folder.empty()) {
    check(!setup.data.empty(), "--steps 0 needs something to do: --validation or --export.");
    setup.validation = setup.data;
  }
  if (options.trains()) check_validation_tokens(setup);

  const std::string description = describe_run(setup);
  std::atomic<bool> stopped = false;
  std::string farewell;  // Stays empty in the processes of other ranks.
  survive_closed_pipes();
  launch(setup.mesh, setup.launch, [&](const DeviceMesh& mesh) {
    // Until all the ranks have arrived there is nothing to save, and a signal ends the process.
    if (!options.out.empty()) catch_stop_signals();
    check_same_on_all_ranks(mesh, "the run", description);
    if (options.gemm_dtype != GemmDType::none) mesh.kernels().check_can_quantize();
    if (options.trains()) check_run_fits(setup, mesh);
    const std::optional<std::string> message = RankRun(setup, mesh).run();
    stopped = message.has_value();
    if (message && mesh.rank() == 0) farewell = *message;
  });
  if (stopped) throw Exit(kStopped, farewell);
}

}  // namespace weft::cli
