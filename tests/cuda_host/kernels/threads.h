#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>

// Runs a kernel on the host, with a fiber for each thread. Blocks, warps and lanes take their turns in a shuffled
// order, and a warp runs as far ahead of the others as barriers let it. Shared memory starts as NaN and is a heap block
// of its exact size. Breaking one of CUDA's rules ends the process with a message.

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace weft::cuda_host {

constexpr int kLanes = 32;
constexpr int kMostSharedBytes = 99 << 10;  // sm_86 and sm_89

cudaError_t allow_shared_bytes(const void* kernel, int bytes, int limit = kMostSharedBytes);
/// Checks the launch against the limits of the smallest GPU that we support, then queues it.
cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread_body);

// The rest is called by a kernel's threads.

void kernel_rule(bool holds, const char* rule);
std::byte* block_memory();

/// Waits until every thread of the block has come to the barrier on this `line`.
void meet_block(int line);

using LaneOperands = std::array<void*, kLanes>;
using WarpInstruction = void (*)(const LaneOperands& lanes);
/// Waits until the whole warp has come to the same `instruction`, which then runs once, on all the lanes' operands.
void meet_warp(WarpInstruction instruction, void* operands);
/// The whole warp waits until `ready`, while the others run.
void await_in_warp(std::function<bool()> ready);

/// An asynchronous copy spoils its target at once, and delivers only when it is waited for.
void start_copy(void* shared, const void* global, int bytes);
void commit_copies();
void finish_copies(int groups_left);

}  // namespace weft::cuda_host
