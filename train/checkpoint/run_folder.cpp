#include "weft/train/checkpoint/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>

#include "weft/mesh/host_exchange.h"

namespace weft {

RunFolder::RunFolder(const DeviceMesh& mesh, std::string path) : path_(std::move(path)) {
  const std::string lock_path = path_ + "/weft.lock";
  if (mesh.rank() == 0) {
    const bool is_new = !is_folder(path_);
    make_folder(path_);
    if (is_new) sync_folder(path_ + "/..");
    // The system drops the lock when the process ends, however it ends, so it is never stale.
    const int lock = lock_.emplace(lock_path, O_RDWR | O_CREAT).descriptor();
    if (flock(lock, LOCK_EX | LOCK_NB) != 0) {
      const int cause = errno;
      check(cause == EWOULDBLOCK,
            "cannot lock {}: {}. Choose a folder on a file system that has flock, or mount this one with it (Lustre: "
            "-o flock; NFS: with its lock service running).",
            lock_path, std::generic_category().message(cause));
      fail("another job is using {}; wait for it to end, or choose another folder.", path_);
    }
    clear_staging();
    job_ = fmt::format("{:08x}{:016x}", getpid(), std::chrono::system_clock::now().time_since_epoch().count());
    if (pwrite(lock, job_.data(), job_.size(), 0) != std::ssize(job_) || fsync(lock) != 0)
      fail_on_file("write", lock_path);
  }
  job_ = all_gather_text(mesh, job_, "opening the checkpoints").front();
  check(mesh.rank() == 0 || (is_file(lock_path) && MappedFile(lock_path).head(std::ssize(job_)) == job_),
        "rank {} doesn't see the {} that rank 0 does; checkpoints need a folder that all the machines share.",
        mesh.rank(), path_);
}

std::string RunFolder::staging(int64_t step) const {
  return fmt::format("{}/{}.{}.partial", path_, checkpoint_name(step), job_);
}

void RunFolder::commit(const Manifest& manifest) const {
  const std::string staged = staging(manifest.step);
  write_file(staged + "/" + Manifest::kFileName, manifest.to_json());
  sync_folder(staged);
  rename_path(staged, path_ + "/" + checkpoint_name(manifest.step));
  sync_folder(path_);
}

void RunFolder::prune(int keep) const {
  const std::vector<int64_t> steps = checkpoint_steps(path_);
  for (size_t index = keep; index < steps.size(); ++index) {
    // Renamed first, so that a crash leaves no half of a checkpoint.
    rename_path(path_ + "/" + checkpoint_name(steps[index]), staging(steps[index]));
    remove_path(staging(steps[index]));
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

}  // namespace weft
