#include "weft/train/checkpoint/checkpointer.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "weft/mesh/host_exchange.h"
#include "weft/train/checkpoint/piece_index.h"
#include "weft/train/checkpoint/run_folder.h"
#include "weft/train/checkpoint/snapshot.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"
#include "weft/train/memory_check.h"

// A communicator belongs to its rank's thread, so the threads that save meet in the folder instead: each rank leaves a
// receipt beside its finished file, and rank 0 commits once it has collected them all.

namespace weft {

using namespace detail;

namespace {

using namespace std::chrono_literals;

std::string shard_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

/// Writes the file while another thread hashes its contents.
Manifest::File write_recorded(const std::string& folder, const std::string& name, std::span<const std::byte> bytes) {
  std::future<std::string> checksum = std::async(std::launch::async, [bytes] { return Checksum().add(bytes).hex(); });
  const std::string path = folder + "/" + name, parent = path.substr(0, path.rfind('/'));
  if (parent != folder) make_folder(parent);
  OutputFile file(path);
  file.write(0, bytes);
  file.commit();
  if (parent != folder) sync_folder(parent);
  return {name, std::ssize(bytes), checksum.get()};
}

}  // namespace

class Checkpointer::Impl {
 public:
  Impl(const DeviceMesh& mesh, const std::string& path, CheckpointOptions options)
      : mesh(mesh.root()), options(std::move(options)), folder(this->mesh, path) {}

  void write_shard(int64_t step, int rank) const {
    const std::string staging = folder.staging(step);
    make_folder(staging);
    const Manifest::File file = write_recorded(staging, shard_name(rank), snapshot.bytes());
    PieceIndex index;
    index.add_shard(SafetensorsFile(staging + "/" + file.name), rank);
    write_file(fmt::format("{}/{}.receipt", staging, rank), fmt::format(R"({{"bytes": {}, "xxh3": "{}", "index": {}}})",
                                                                        file.bytes, file.checksum, index.to_json()));
  }

  Manifest::File collect_receipt(int64_t step, int rank, PieceIndex& index) const {
    const std::string path = fmt::format("{}/{}.receipt", folder.staging(step), rank);
    for (auto pause = 100us; !has_appeared(path); pause = std::min<decltype(pause)>(2 * pause, 20ms)) {
      check(std::chrono::steady_clock::now() < give_up_at.load(), "rank {}'s part of step {} never appeared in {}.",
            rank, step, folder.path());
      std::this_thread::sleep_for(pause);
    }
    const JsonField receipt = JsonField::parse(read_file(path, INT32_MAX), path);
    index.add_json(receipt["index"]);
    remove_path(path);
    return {shard_name(rank), receipt["bytes"].integer(0, INT64_MAX), receipt["xxh3"].string()};
  }

  void commit(Manifest manifest, int ranks) {
    for (const auto& [name, contents] : options.attachments) {
      manifest.attachments.push_back(
          write_recorded(folder.staging(manifest.step), name, std::as_bytes(std::span(contents))));
    }
    PieceIndex index;
    for (int rank = 0; rank < ranks; ++rank) manifest.shards.push_back(collect_receipt(manifest.step, rank, index));
    const std::string text = index.to_json();
    manifest.attributes[PieceIndex::kAttribute] =
        write_recorded(folder.staging(manifest.step), PieceIndex::kFileName, std::as_bytes(std::span(text))).checksum;
    folder.commit(manifest);
    folder.prune();
  }

  std::shared_future<void> in_background(std::function<void()> work) {
    return std::async(std::launch::async, [this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        failed = true;
        throw;
      }
    });
  }

  DeviceMesh mesh;
  CheckpointOptions options;
  RunFolder folder;
  std::vector<std::string> damaged;
  Snapshot snapshot;
  std::atomic<Deadline> give_up_at;  ///< When rank 0 stops looking for receipts.
  std::atomic<bool> failed = false;
  std::shared_future<void> written;
  std::shared_future<void> committed;  ///< Only on rank 0.
};

Checkpointer::Checkpointer(const DeviceMesh& mesh, const std::string& folder, CheckpointOptions options) {
  check(options.keep >= 0, "Checkpointer: can't keep {} checkpoints.", options.keep);
  for (const auto& [name, contents] : options.attachments) {
    check(
        is_inner_path(name) && name != Manifest::kFileName && !name.starts_with("rank-") && !name.ends_with(".receipt"),
        "Checkpointer: an attachment can't be named \"{}\".", name);
  }
  impl_ = std::make_unique<Impl>(mesh, folder, std::move(options));
}

Checkpointer::~Checkpointer() {
  if (!impl_->committed.valid()) return;
  // After an error the other ranks may be gone, so they get only a moment.
  impl_->written.wait();
  impl_->give_up_at = std::uncaught_exceptions() > 0 ? std::chrono::steady_clock::now() + 2s : impl_->mesh.deadline();
  impl_->committed.wait();
  try {
    impl_->folder.clear_staging();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next job clears it.
  }
}

std::optional<Checkpoint> Checkpointer::latest(const DamageReport& report) {
  wait();
  const DeviceMesh& mesh = impl_->mesh;
  impl_->damaged.clear();
  const auto note = [&](const std::string& folder, const std::string& reason) {
    if (mesh.rank() != 0) return;
    impl_->damaged.push_back(folder);
    if (report) report(folder, reason);
  };
  std::optional<Checkpoint> newest = newest_checkpoint(impl_->folder.path(), note, [&](const std::string& folder) {
    // With the name in the label, ranks that see different checkpoints get an error.
    const std::string label = "verifying " + folder.substr(folder.rfind('/') + 1);
    return std::ranges::max(all_gather_text(mesh, find_damage(folder, mesh.rank(), mesh.size()), label));
  });
  barrier(mesh, "choosing a checkpoint");
  return newest;
}

void Checkpointer::save(int64_t step, const StateDict& state, StringMap attributes, Standing standing) {
  check(step >= 0, "Checkpointer: a step can't be negative, but is {}.", step);
  wait();
  Impl& impl = *impl_;
  const int rank = impl.mesh.rank();
  // The ranks of a host add up their copies, or the system might end the job for the sake of a save.
  if (const auto shortfall = find_host_shortfall(impl.mesh, impl.snapshot.extra_bytes(state))) {
    throw SharedError(describe(*shortfall, "the copy of the state that a save writes from") + " Use more machines.");
  }
  share_errors(impl.mesh, fmt::format("saving step {}", step), [&] {
    if (rank == 0) {
      for (const std::string& folder : std::exchange(impl.damaged, {})) impl.folder.set_aside(folder);
      const std::vector<int64_t> steps = checkpoint_steps(impl.folder.path());
      if (!steps.empty() && steps.front() >= step) {
        fail("{} already holds step {}, so step {} can't be saved there; resume from it, or choose another folder.",
             impl.folder.path(), steps.front(), step);
      }
    }
    impl.snapshot.take(state);
  });

  impl.give_up_at = Deadline::max();
  impl.failed = false;
  impl.written = impl.in_background([&impl, step, rank] { impl.write_shard(step, rank); });
  if (rank != 0) return;
  Manifest manifest{step, std::move(attributes)};
  const bool permanent = impl.options.keep_every > 0 && step % impl.options.keep_every == 0;
  manifest.set_policy(permanent ? 0 : impl.options.keep, standing);
  impl.committed = impl.in_background([&impl, written = impl.written, ranks = impl.mesh.size(), manifest] {
    written.get();
    impl.commit(manifest, ranks);
  });
}

void Checkpointer::wait() {
  Impl& impl = *impl_;
  if (!impl.written.valid()) return;
  std::exception_ptr failure;
  try {
    share_errors(impl.mesh, "writing a checkpoint", [&] { impl.written.get(); });
  } catch (const SharedError&) {
    failure = std::current_exception();
  }
  impl.give_up_at = failure ? std::chrono::steady_clock::now() : impl.mesh.deadline();
  if (impl.committed.valid()) impl.committed.wait();
  impl.written = {};
  impl.failed = false;
  share_errors(impl.mesh, "committing a checkpoint", [&] {
    const std::shared_future<void> committed = std::exchange(impl.committed, {});
    if (!committed.valid()) return;
    impl.folder.clear_staging();
    if (failure) std::rethrow_exception(failure);
    committed.get();
  });
}

bool Checkpointer::has_failed() const { return impl_->failed; }

}  // namespace weft
