#include "weft/runtime/cuda/cuda_device.h"
#include "weft/runtime/stopwatch.h"

namespace weft::detail {
namespace {

class EventStopwatch final : public Stopwatch {
 public:
  explicit EventStopwatch(CudaDevice& device) : device_(device.shared_from_this(), &device) {
    device.graphs().begin_single_use();
  }
  ~EventStopwatch() override { device_->graphs().end_single_use(); }

  void mark() override {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDefault), "creating an event");
    events_.emplace_back(event);
    // In a capture, only an external event becomes a node of the graph, and so gets a time.
    const unsigned flags = device_->graphs().capturing() ? cudaEventRecordExternal : cudaEventRecordDefault;
    check_cuda(cudaEventRecordWithFlags(event, device_->stream(), flags), "recording an event");
  }

  std::vector<double> read() override {
    device_->synchronize();
    std::vector<double> seconds(events_.size());
    for (size_t i = 1; i < events_.size(); ++i) {
      float milliseconds = 0;
      check_cuda(cudaEventElapsedTime(&milliseconds, events_[0].get(), events_[i].get()), "reading an event's time");
      seconds[i] = milliseconds / 1e3;
    }
    return seconds;
  }

 private:
  std::shared_ptr<CudaDevice> device_;
  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> events_;
};

}  // namespace

std::unique_ptr<Stopwatch> CudaDevice::make_stopwatch() { return std::make_unique<EventStopwatch>(*this); }

}  // namespace weft::detail
