#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "mesh_benchmark.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/scope_exit.h"
#include "weft/weft.h"

namespace weft::bench {

using namespace detail;

namespace {

struct FileOptions {
  std::string model = "medium";
  std::string folder = ".";
  int64_t batch = 2;
  int64_t seq = 256;
  int64_t rounds = 3;
};

/// A model that is being trained, with a folder to itself. Each function times one round.
class FileJob {
 public:
  FileJob(const DeviceMesh& mesh, const FileOptions& options, std::string folder)
      : mesh_(mesh), options_(options), folder_(std::move(folder)), model_(open_llama(options.model).config) {
    parallelize_llama(model_, mesh);
    trainer_.emplace(
        model_, mesh, AdamW{}, [this](const Batch& batch) { return model_.loss(batch.tokens, batch.targets); },
        TrainerOptions{.dtype = DType::bf16});
  }

  Measurement export_weights(DType dtype) {
    if (mesh_.rank() == 0) remove_path(weights());
    const auto work = [&] { export_llama(model_.config, model_.state_dict(), weights(), {.dtype = dtype}); };
    return beside_copy(time_together(mesh_, work), weights(), /*synced=*/true);
  }

  Measurement load_weights(DType dtype) {
    export_llama(model_.config, model_.state_dict(), weights(), {.dtype = dtype});
    const auto work = [&] { load_state(*open_llama(weights()).weights, model_.state_dict()); };
    return beside_copy(time_together(mesh_, work), weights(), /*synced=*/false);
  }

  /// The first save of a job, which also takes the memory for its copy of the shards.
  Measurement save() {
    if (mesh_.rank() == 0) remove_path(run());
    Checkpointer checkpoints(mesh_, run());
    const double pause = time_together(mesh_, [&] { checkpoints.save(0, trainer_->state_dict()); });
    const double rest = time_together(mesh_, [&] { checkpoints.wait(); });
    Measurement result = beside_copy(pause + rest, run() + "/" + checkpoint_name(0), /*synced=*/true);
    result.counters["pause_s"] = pause;
    return result;
  }

  /// With the checksums.
  Measurement resume() {
    Checkpointer checkpoints(mesh_, run());
    if (!checkpoints.latest()) checkpoints.save(0, trainer_->state_dict());
    checkpoints.wait();
    const auto work = [&] { load_state(checkpoints.latest()->tensors(), trainer_->state_dict()); };
    return beside_copy(time_together(mesh_, work), run() + "/" + checkpoint_name(0), /*synced=*/false);
  }

  Measurement step() {
    const DeviceMesh data = data_mesh(mesh_);
    const int64_t rows = ceil_div<int64_t>(options_.batch, data.size());
    const std::vector<int32_t> tokens(rows * options_.seq, 0);
    const Batch batch = local_batch(data, rows, options_.seq, tokens, tokens);
    return {time_together(mesh_, [&] { trainer_->step(batch); })};
  }

 private:
  std::string weights() const { return folder_ + "/weights"; }
  std::string run() const { return folder_ + "/run"; }

  /// What ends on the disk is compared with a copy that does too.
  Measurement beside_copy(double seconds, const std::string& source, bool synced) const {
    const std::string copy = folder_ + "/copy";
    const double copy_seconds = time_together(mesh_, [&] {
      if (mesh_.rank() != 0) return;
      std::filesystem::copy(source, copy);
      for (const auto& file : std::filesystem::directory_iterator(copy)) {
        if (synced) fsync(OpenFile(file.path(), O_RDONLY).descriptor());
      }
    });
    if (mesh_.rank() == 0) remove_path(copy);
    return {seconds, {{"copy_s", copy_seconds}}};
  }

  DeviceMesh mesh_;
  const FileOptions& options_;
  std::string folder_;
  Llama model_;
  std::optional<Trainer> trainer_;
};

/// The least of each figure over the rounds.
Measurement best_of(const DeviceMesh& mesh, const FileOptions& options,
                    const std::function<Measurement(FileJob&)>& round) {
  const std::string folder =
      all_gather_text(mesh, fmt::format("{}/weft-bench-{}", options.folder, getpid()), "folder")[0];
  const ScopeExit clean_up([&] {
    std::error_code ignored;
    if (mesh.rank() == 0) std::filesystem::remove_all(folder, ignored);
  });
  FileJob job(mesh, options, folder);
  Measurement best = round(job);
  for (int64_t done = 1; done < options.rounds; ++done) {
    const Measurement next = round(job);
    best.seconds = std::min(best.seconds, next.seconds);
    for (auto& [name, value] : best.counters) value = std::min(value, next.counters.at(name));
  }
  if (best.counters.contains("copy_s")) best.counters["of_copy_speed"] = best.counters["copy_s"] / best.seconds;
  return best;
}

std::vector<Case> file_cases(const DeviceMesh& mesh, const FileOptions& options) {
  std::vector<Case> cases;
  const auto add = [&](const std::string& name, const std::function<Measurement(FileJob&)>& round) {
    cases.push_back({name, [=, &options](int64_t) { return best_of(mesh, options, round); }, 1});
  };
  for (const DType dtype : {DType::bf16, DType::f32}) {
    add(fmt::format("load/{}", name_of(dtype)), [dtype](FileJob& job) { return job.load_weights(dtype); });
    add(fmt::format("export/{}", name_of(dtype)), [dtype](FileJob& job) { return job.export_weights(dtype); });
  }
  add("save", &FileJob::save);
  add("resume", &FileJob::resume);
  add("step", &FileJob::step);
  return cases;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  weft::bench::FileOptions options;
  return weft::bench::run_suite(
      argc, argv,
      {.description = "Times loading, exporting, saving and resuming, each beside a plain copy of the same files.",
       .options = {{"--model", &options.model, "A preset or a config.json"},
                   {"--folder", &options.folder, "On the disk to measure"},
                   {"--batch", &options.batch, "Sequences in the step that a save's pause is compared with"},
                   {"--seq", &options.seq, "Their length"},
                   {"--rounds", &options.rounds, "Of which the best counts"}},
       .cases = [&](const weft::DeviceMesh& mesh) { return weft::bench::file_cases(mesh, options); }});
}
