#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace weft::detail {

/// Throws an Error that says what was being done, such as "creating a stream", unless `status` is success.
void check_cuda(cudaError_t status, const char* doing);

template <auto destroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    destroy(object);
  }
};

/// Owns a C library's handle, of a pointer type: Owned<cudaGraph_t, cudaGraphDestroy>.
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

/// A queue of work on the current GPU, which the legacy default stream does not hold up.
class Stream {
 public:
  enum class Priority { normal, high };

  explicit Stream(Priority priority = Priority::normal);
  operator cudaStream_t() const { return handle_.get(); }

 private:
  Owned<cudaStream_t, cudaStreamDestroy> handle_;
};

/// A place in a stream. One that was never recorded has been reached.
class Event {
 public:
  Event();

  /// Moves the event to the end of `stream`.
  void record(cudaStream_t stream);
  /// Holds back the work queued on `stream` from now on until the place last recorded is reached.
  void block(cudaStream_t stream) const;
  bool reached() const;

  /// Orders what is queued on `later` from now on behind what has been queued on `earlier`.
  void order(cudaStream_t earlier, cudaStream_t later) {
    record(earlier);
    block(later);
  }

 private:
  Owned<cudaEvent_t, cudaEventDestroy> handle_;
};

/// Queues a copy between any two of host and device memory.
void copy_async(void* destination, const void* source, size_t bytes, cudaStream_t stream);

}  // namespace weft::detail
