#include "tests/cuda_host/kernels/threads.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "tests/cuda_host/kernels/fiber.h"
#include "tests/cuda_host/streams.h"

namespace weft::cuda_host {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr int kFinished = -1;

struct AsyncCopy {
  void* target;
  const void* source;
  int bytes;
  int group;
};

void run_threads_forever();

struct GpuThread {
  Fiber fiber{run_threads_forever};
  uint3 index{};
  WarpInstruction instruction = nullptr;  ///< What it waits for in its warp, if anything.
  void* operands = nullptr;
  std::function<bool()> ready;  ///< What it then waits for in its block, if anything.
  int barrier = 0;              ///< Otherwise: the line of the barrier that it waits at, or kFinished.
  std::vector<AsyncCopy> copies;
  int committed = 0;
};

/// Runs one block at a time.
struct Multiprocessor {
  std::mutex mutex;
  std::deque<GpuThread> threads;
  GpuThread* current = nullptr;
  const std::function<void()>* body = nullptr;
  std::span<std::byte> memory;
  std::minstd_rand random{seed()};

  std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
  }

  /// Until its lanes wait at __syncthreads or have finished; or, returning false, until they await another warp.
  bool run_warp(unsigned warp, bool& moved) {
    std::array<GpuThread*, kLanes> lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = &threads[warp * kLanes + lane];
    for (;;) {
      if (lanes[0]->ready && !lanes[0]->ready()) return false;
      moved = true;
      const unsigned scramble = random() % kLanes;
      LaneOperands operands;
      for (unsigned turn = 0; turn < kLanes; ++turn) {
        current = lanes[turn ^ scramble];
        threadIdx = current->index;
        current->fiber.resume();
        operands[turn ^ scramble] = current->operands;
        kernel_rule(current->instruction == lanes[scramble]->instruction,
                    "a warp's lanes run its instructions together");
      }
      if (current->instruction == nullptr) return true;
      current->instruction(operands);
    }
  }

  void run_block(unsigned count) {
    std::fill(memory.begin(), memory.end(), std::byte{0xff});
    do {
      for (std::vector<unsigned> warps = shuffled(count / kLanes); !warps.empty();) {
        bool moved = false;
        std::erase_if(warps, [&](unsigned warp) { return run_warp(warp, moved); });
        kernel_rule(moved, "a block's warps don't all wait for each other");
        std::shuffle(warps.begin(), warps.end(), random);
      }
      for (unsigned i = 0; i < count; ++i) {
        kernel_rule(threads[i].barrier == threads[0].barrier, "all of a block's threads come to each barrier");
      }
    } while (threads[0].barrier != kFinished);
  }

  void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body) {
    const std::scoped_lock lock(mutex);
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    body = &thread_body;
    std::vector<std::byte> shared(config.dynamicSmemBytes);
    memory = shared;
    const unsigned count = blockDim.x * blockDim.y * blockDim.z;
    kernel_rule(count % kLanes == 0, "blocks here are whole warps");
    while (threads.size() < count) threads.emplace_back();
    for (unsigned i = 0; i < count; ++i) {
      threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    }
    for (const unsigned block : shuffled(gridDim.x * gridDim.y * gridDim.z)) {
      blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
      run_block(count);
    }
  }
};

Multiprocessor multiprocessor;
std::mutex allowances_mutex;
std::map<const void*, size_t> shared_allowances;

void pause_thread(WarpInstruction instruction, void* operands, int barrier) {
  GpuThread& thread = *multiprocessor.current;
  thread.instruction = instruction;
  thread.operands = operands;
  thread.barrier = barrier;
  thread.fiber.suspend();
}

void run_threads_forever() {
  for (;;) {
    multiprocessor.current->committed = 0;
    (*multiprocessor.body)();
    kernel_rule(multiprocessor.current->copies.empty(), "a thread waits for its asynchronous copies");
    pause_thread(nullptr, nullptr, kFinished);
  }
}

bool fits(dim3 size, dim3 limit) {
  return std::min({size.x, size.y, size.z}) > 0 && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

}  // namespace

cudaError_t allow_shared_bytes(const void* kernel, int bytes, int limit) {
  if (bytes > limit) return cudaErrorInvalidValue;
  const std::scoped_lock lock(allowances_mutex);
  shared_allowances[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread_body) {
  const dim3 block = config.blockDim;
  if (!fits(config.gridDim, {INT32_MAX, 65535, 65535}) || !fits(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  if (const std::scoped_lock lock(allowances_mutex);
      config.dynamicSmemBytes > shared_allowances.try_emplace(kernel, kDefaultSharedBytes).first->second) {
    return cudaErrorInvalidValue;
  }
  return enqueue(config.stream, [config, body = std::move(thread_body)] { multiprocessor.run_grid(config, body); });
}

void kernel_rule(bool holds, const char* rule) {
  if (holds) return;
  fmt::print(stderr, "Thread ({}, {}) of block {} broke a rule of CUDA: {}.\n", threadIdx.x, threadIdx.y, blockIdx.x,
             rule);
  std::abort();
}

std::byte* block_memory() { return multiprocessor.memory.data(); }

void meet_block(int line) { pause_thread(nullptr, nullptr, line); }

void meet_warp(WarpInstruction instruction, void* operands) { pause_thread(instruction, operands, 0); }

void await_in_warp(std::function<bool()> ready) {
  GpuThread& thread = *multiprocessor.current;
  thread.ready = std::move(ready);
  meet_warp([](const LaneOperands& /*lanes*/) {}, nullptr);
  thread.ready = nullptr;
}

void start_copy(void* shared, const void* global, int bytes) {
  const auto offset = static_cast<size_t>(static_cast<std::byte*>(shared) - block_memory());
  kernel_rule(offset < multiprocessor.memory.size(), "an asynchronous copy goes to shared memory");
  kernel_rule(offset % 16 == 0 && reinterpret_cast<uintptr_t>(global) % 16 == 0 && bytes >= 0 && bytes <= 16,
              "an asynchronous copy moves at most 16 bytes, between aligned addresses");
  std::memset(shared, 0xff, 16);
  multiprocessor.current->copies.push_back({shared, global, bytes, multiprocessor.current->committed});
}

void commit_copies() { ++multiprocessor.current->committed; }

void finish_copies(int groups_left) {
  GpuThread& thread = *multiprocessor.current;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed - groups_left; ++copy) {
    std::memset(copy->target, 0, 16);
    std::memcpy(copy->target, copy->source, copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace weft::cuda_host
