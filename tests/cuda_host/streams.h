#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

// The CUDA runtime on the host. Work is put off until a thread waits for it, and then runs, one piece at a time, in
// an unfriendly order that only streams and events constrain. WEFT_HOST_SEED chooses the order, and WEFT_HOST_GPUS
// says how many GPUs there are (by default 1).

namespace weft::cuda_host {

/// Queues a kernel. `work` may run on any thread, and again for each launch of a graph that captured it.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

uint64_t seed();

}  // namespace weft::cuda_host
