#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

// What the doubles of the CUDA runtime and NCCL share. Every entry point holds `machine().mutex` throughout.

namespace weft::cuda_host {

/// Returns false while it waits for another GPU, and is then called again.
using Step = std::function<bool()>;

/// A piece of queued work.
struct Task {
  Step step;  ///< Null once it has run.
  int lane = 0;
  int blockers = 0;
  std::vector<std::shared_ptr<Task>> followers;
};

/// The tasks that must have run for a place in a stream to be reached.
using Frontier = std::set<std::shared_ptr<Task>>;

struct Capture;

struct Block {
  enum class Kind { device, pinned };

  size_t bytes = 0;
  Kind kind = Kind::device;
  int gpu = 0;
};

/// What is kept for each GPU.
struct Gpu {
  Frontier last_graph;
  Frontier last_ordered;     ///< The last step that `submit_in_order` queued outside a graph.
  size_t foreign_bytes = 0;  ///< A test may set this, for memory that other programs have taken.
  bool pool_keeps_memory = false;
  size_t pooled_bytes = 0;  ///< Freed, but not handed back to the GPU.
};

class Machine {
 public:
  /// Adds a task behind `after`. Tasks of one lane are favoured, or starved, together.
  std::shared_ptr<Task> add(Step step, int lane, const Frontier& after);
  /// Runs tasks until `done`, and returns false if none can run before then.
  bool run_until(const std::function<bool()>& done);
  /// The same, but where none can run it lets other threads queue more.
  void wait_until(const std::function<bool()>& done);
  bool one_in(unsigned chances);

  /// The block that holds `address`, or null for pageable memory. It is a violation for `bytes` to run past its end.
  const Block* block_of(const void* address, size_t bytes) const;

  std::mutex mutex;
  std::map<const std::byte*, Block> blocks;
  std::set<cudaStream_t> streams;
  std::map<int, Gpu> gpus;

 private:
  uint64_t random();

  std::vector<std::shared_ptr<Task>> ready_;
  uint64_t draws_ = 0;
  uint64_t favour_ = 0;
};

Machine& machine();
inline std::unique_lock<std::mutex> lock_machine() { return std::unique_lock(machine().mutex); }

/// Ends the process, for what would hang or corrupt memory on a real GPU.
void insist(bool condition, const char* rule);

bool reached(const Frontier& frontier);

/// The calling thread's.
int current_gpu();

/// Queues `step` on `stream`, or adds it to the graph that the stream is captured into.
cudaError_t submit(cudaStream_t stream, Step step);

/// The same, but also behind the GPU's last such step, on whichever stream. Each graph has an order of its own.
cudaError_t submit_in_order(cudaStream_t stream, Step step);

/// For the calls that a capture forbids on its thread: spoils that capture and returns true, if there is one.
bool spoils_capture();

/// A step that runs `work` and is done.
template <class Work>
Step at_once(Work work) {
  return [work = std::move(work)] {
    work();
    return true;
  };
}

}  // namespace weft::cuda_host

struct CUstream_st {
  int gpu = 0;
  int lane = 0;
  weft::cuda_host::Frontier frontier;
  std::shared_ptr<weft::cuda_host::Capture> capture;  ///< While it is being captured.
};
