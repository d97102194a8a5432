#pragma once

#include <gtest/gtest.h>

#include "weft/runtime/executable.h"
#include "weft/runtime/recorder.h"

namespace weft::testing {

using namespace detail;

class IncrementAtWait final : public CollectiveCall {
 public:
  IncrementAtWait() : CollectiveCall({}) {}
  void start(std::span<const View> views) override { held_.assign(views.begin(), views.end()); }
  void wait() override { *held_[1].row<float>(0) = *held_[0].row<float>(0) + 1; }
  std::shared_ptr<CollectiveCall> duplicate() const override { return std::make_shared<IncrementAtWait>(); }

 private:
  std::vector<View> held_;
};

/// Programs over tensors of one number, with an op that adds one and a "collective" that does so at its wait.
class Programs : public ::testing::Test {
 protected:
  Tensor constant(float value) { return Tensor::from_values(*device, {1}, std::vector{value}); }
  Tensor temporary(int64_t size = 1) { return Tensor::empty(*device, {size}, DType::f32); }

  Tensor increment(const std::string& name, const Tensor& in, Tensor out = {},
                   InstructionKind kind = InstructionKind::elementwise) {
    if (!out) out = temporary();
    const auto run = [this](std::span<const View> views) {
      *views[1].row<float>(0) = *views[0].row<float>(0) + 1;
      ++kernels_run;
    };
    recorder.emit({name, run, kind}, std::vector<Operand>{in, write_to(out)});
    return out;
  }

  /// The same, as the passes see a matrix product.
  Tensor product(const std::string& name, const Tensor& in, const Tensor& out) {
    return increment(name, in, out, InstructionKind::gemm);
  }

  static Action increment_at_wait(const std::string& name) {
    return {.name = name, .kind = InstructionKind::collective, .collective = std::make_shared<IncrementAtWait>()};
  }

  Tensor collective(const std::string& name, const Tensor& in, Tensor out = {}) {
    if (!out) out = temporary();
    recorder.emit(increment_at_wait(name), std::vector<Operand>{in, write_to(out)});
    return out;
  }

  /// Runs the optimised program with dead memory poisoned, and lists it.
  std::string compile_and_run(const std::function<void()>& body) {
    Executable executable(*device, recorder.record(body));
    executable.bind(device->allocate(executable.arena_bytes()), true);
    executable.run();
    return to_string(executable.program());
  }

  std::shared_ptr<Device> device = make_cpu_device();
  Recorder& recorder = device->recorder();
  int kernels_run = 0;
};

}  // namespace weft::testing
