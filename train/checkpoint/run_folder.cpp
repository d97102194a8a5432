#include "weft/train/checkpoint/run_folder.h"

#include <utility>

#include "weft/mesh/host_exchange.h"
#include "weft/train/io/checksum.h"
#include "weft/train/shared_error.h"

namespace weft::detail {

RunFolder::RunFolder(const DeviceMesh& mesh, std::string path) : path_(std::move(path)) {
  share_errors(mesh, "claiming the checkpoints", [&] {
    if (mesh.rank() != 0) return;
    claim_.emplace(path_, Claim::Kind::folder);
    clear_staging();
  });
  const std::string holder = all_gather_text(mesh, claim_ ? claim_->holder() : "", "opening the checkpoints").front();
  job_ = Checksum().add(holder).hex();
  share_errors(mesh, "finding the checkpoints", [&] {
    const std::string lock = path_ + "/" + Claim::kLockName;
    check(mesh.rank() == 0 || (has_appeared(lock) && MappedFile(lock).head(std::ssize(holder)) == holder),
          "rank {} doesn't see the {} that rank 0 does; checkpoints need a folder that all the machines share, on a "
          "disk with room.",
          mesh.rank(), path_);
  });
}

std::string RunFolder::staging(int64_t step) const {
  return fmt::format("{}/{}.{}.partial", path_, checkpoint_name(step), job_);
}

void RunFolder::commit(const Manifest& manifest) {
  const std::string staged = staging(manifest.step);
  write_file(staged + "/" + Manifest::kFileName, manifest.to_json());
  sync_folder(staged);
  const bool blown_up = manifest.standing() == Standing::blown_up;
  const std::string name = fmt::format("{}/{}{}", path_, blown_up ? "blown-up-" : "", checkpoint_name(manifest.step));
  if (blown_up) remove_path(name);
  rename_path(staged, name);
  sync_folder(path_);
  const std::string superseded = std::exchange(blown_up_, blown_up ? name : "");
  if (!superseded.empty() && superseded != name) remove_path(superseded);
}

void RunFolder::prune() {
  int64_t newer = 0, newer_and_good = 0;
  for (const int64_t step : checkpoint_steps(path_)) {
    const std::string folder = path_ + "/" + checkpoint_name(step);
    Manifest manifest;
    try {
      if (!permanent_.contains(step)) manifest = Checkpoint(folder).manifest();
    } catch (const Error&) {
      continue;  // Its policy is unknown, so it stays, but it can't stand in for an older one.
    }
    const bool good = manifest.standing() == Standing::good;
    if (manifest.keep() > 0 && (good ? newer_and_good : newer) >= manifest.keep()) {
      // Renamed first, so that a crash leaves no half of a checkpoint.
      rename_path(folder, staging(step));
      remove_path(staging(step));
      continue;
    }
    if (good && manifest.keep() == 0) permanent_.insert(step);
    ++newer;
    newer_and_good += good ? 1 : 0;
  }
}

void RunFolder::set_aside(const std::string& checkpoint) const {
  rename_path(checkpoint, fmt::format("{}.{}.damaged", checkpoint, job_));
}

void RunFolder::clear_staging() const {
  for (const std::string& name : list_folder(path_)) {
    if (name.starts_with("step-") && name.ends_with(".partial")) remove_path(path_ + "/" + name);
  }
}

}  // namespace weft::detail
