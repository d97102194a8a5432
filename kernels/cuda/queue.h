#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <set>
#include <vector>

#include "weft/runtime/cuda/handles.h"
#include "weft/runtime/device.h"
#include "weft/runtime/view.h"

namespace weft::detail {
class CudaDevice;
}

namespace weft::detail::cuda {

/// A rank's scratch memory: numbered blocks that only grow.
class Workspace {
 public:
  explicit Workspace(Device& device);

  Device& device() const;
  cudaStream_t stream() const;
  /// A second stream, on which nothing runs. It serves to capture a graph inside the one that is being captured.
  cudaStream_t side_stream() const { return side_stream_; }
  /// Whether what is queued now goes into a CUDA graph.
  bool capturing() const;

  /// Block number `index`, with room for `bytes`. It can't grow while the stream is being captured.
  std::byte* block(size_t index, size_t bytes);

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    size_t bytes = 0;
  };

  std::shared_ptr<CudaDevice> device_;
  Stream side_stream_;
  std::vector<Block> blocks_;
  std::set<std::shared_ptr<std::byte>> captured_;  ///< Graphs point into these, even once they are outgrown.
};

/// Where one call of Kernels sends its launches and finds its scratch memory.
class Queue {
 public:
  explicit Queue(Workspace& workspace) : workspace_(&workspace) {}

  operator cudaStream_t() const { return aside_ ? workspace_->side_stream() : workspace_->stream(); }
  bool capturing() const { return workspace_->capturing(); }
  /// A copy that sends its launches to the workspace's side stream.
  Queue aside() const {
    Queue copy = *this;
    copy.aside_ = true;
    return copy;
  }

  /// Uninitialised, and apart from all else that this Queue has given out. A copy of a Queue borrows: what the copy
  /// gives out, the original may give out again.
  void* scratch(size_t bytes) { return workspace_->block(taken_++, bytes); }
  View scratch(int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return {scratch(rows * cols * size_of(dtype)), rows, cols, cols, dtype};
  }

 private:
  Workspace* workspace_;
  size_t taken_ = 0;
  bool aside_ = false;
};

/// Each throws an Error: for more blocks than a grid holds, and for a launch that failed.
unsigned grid_size(int64_t blocks);
void check_launch(cudaError_t status);

/// `count`, for a kernel that indexes `what` in 32 bits. Throws an Error past 2^30, so that sums of indices fit too.
int small_count(int64_t count, const char* what);

/// Of the current GPU.
int attribute_of_gpu(cudaDeviceAttr attribute);

}  // namespace weft::detail::cuda
