#include <gtest/gtest.h>

#include <algorithm>

#include "tests/mesh/exchange.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/runtime/executable.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Devices);

TEST_P(Devices, AnUploadTakesItsTurnAndItsSourceIsFreeAtOnce) {
  on_mesh({}, [](const DeviceMesh& mesh) {
    constexpr int64_t kUploads = 40;
    const Tensor slot = tensor_of(mesh, {0}), history = tensor_of(mesh, Floats(kUploads));
    const Floats expected = pattern(0, kUploads);
    for (int64_t i = 0; i < kUploads; ++i) {
      slot.set_values(Floats{expected[i]});
      emit_copy(slot, history.slice({i, i + 1}));
    }
    EXPECT_EQ(history.values(), expected);
  });
}

TEST_P(Devices, LargeUploadsArriveWhole) {
  on_mesh({}, [](const DeviceMesh& mesh) {
    std::vector<int32_t> sent(1'300'001), received(sent.size());
    std::iota(sent.begin(), sent.end(), 0);
    const Tensor tensor = Tensor::from_values(mesh.device(), {std::ssize(sent)}, sent);
    mesh.device().download(received.data(), tensor.data(), sent.size() * sizeof(int32_t));
    EXPECT_TRUE(received == sent);
  });
}

TEST_P(Devices, RunningOutOfMemoryIsAnErrorWithTheSize) {
  if (GetParam().device == DeviceKind::cpu) GTEST_SKIP() << "the host promises more than it has";
  on_mesh({}, [](const DeviceMesh& mesh) {
    EXPECT_GT(mesh.device().free_bytes(), 0U);
    EXPECT_TRUE(fails_with({"out of memory", "MiB free", "needs 4194304 MiB"},
                           [&] { mesh.device().allocate(size_t{4} << 40); }));
  });
}

class Timeline final : public InstructionObserver {
 public:
  void begin(const Instruction& instruction) override { text += "<" + instruction.action.name; }
  void end(const Instruction& /*instruction*/) noexcept override { text += ">"; }

  std::string text;
};

TEST_P(Devices, ObserversSeeEachInstructionBeginAndEndEvenIfItThrows) {
  on_mesh({}, [](const DeviceMesh& mesh) {
    const auto timeline = std::make_shared<Timeline>();
    mesh.device().observe(timeline);
    emit_copy(tensor_of(mesh, {1}), tensor_of(mesh, {0}));
    const Action broken{"broken", [](std::span<const View> /*views*/) { fail("no luck"); }};
    EXPECT_TRUE(fails_with({"no luck"}, [&] { mesh.device().recorder().emit(broken, {}); }));
    EXPECT_EQ(timeline->text, "<copy><broken>");
  });
}

TEST_P(Devices, WithAGpuToARankReplaysAfterTheSecondAreGraphs) {
  for (const int size : {1, 2}) {
    const bool graphs = GetParam().device == DeviceKind::cuda && size <= gpu_count();
    on_mesh({{"dp", size}}, [&](const DeviceMesh& mesh) {
      const Tensor input = tensor_of(mesh, {0}), output = tensor_of(mesh, {0});
      Executable step(mesh.device(),
                      mesh.device().recorder().record([&] { emit_one(mesh, Kind::all_reduce, {input, output, {1}}); }));
      const auto timeline = std::make_shared<Timeline>();
      mesh.device().observe(timeline);
      for (const float value : {1, 2, 3, 4, 5}) {
        input.set_values(Floats{value});
        step.run();
        EXPECT_EQ(output.values(), Floats{value * size});
      }
      EXPECT_EQ(std::ranges::count(timeline->text, '<'), graphs ? 2 : 5);
    });
  }
}

}  // namespace
}  // namespace weft::testing
