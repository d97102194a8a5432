#include "weft/kernels/cuda/trial.h"

#include <algorithm>
#include <cmath>

#include "weft/kernels/cuda/launchers.h"
#include "weft/runtime/cuda/handles.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

uintptr_t start_of(const View* view) { return reinterpret_cast<uintptr_t>(view->data); }

uintptr_t end_of(const View* view) {
  return start_of(view) + ((view->rows - 1) * view->stride + view->cols) * size_of(view->dtype);
}

}  // namespace

Trial::Trial(Device& device, Queue queue)
    : device_(device), queue_(queue), stalled_(allocate(1, 1)), total_(allocate(1, 1)) {}

std::byte* Trial::allocate_bytes(size_t bytes) try {
  return memory_.emplace_back(device_.allocate(bytes)).get();
} catch (const Error&) {
  throw OutOfMemory();
}

View Trial::allocate(int64_t rows, int64_t cols, DType dtype) {
  return {allocate_bytes(rows * cols * size_of(dtype)), rows, cols, cols, dtype};
}

void Trial::relocate(std::vector<View*> views) {
  std::erase_if(views, [](const View* view) { return !*view; });
  std::ranges::sort(views, {}, start_of);
  for (auto first = views.begin(), last = first; first != views.end(); first = last) {
    const uintptr_t begin = start_of(*first) / Device::kAlignment * Device::kAlignment;
    uintptr_t end = end_of(*first);
    for (++last; last != views.end() && start_of(*last) < end; ++last) end = std::max(end, end_of(*last));
    std::byte* const memory = allocate_bytes(end - begin);
    std::for_each(first, last, [&](View* view) { view->data = memory + (start_of(view) - begin); });
  }
}

void Trial::copy(const View& from, View to) {
  to.accumulate = false;
  map(queue_, formulas::Identity{}, std::array{from, to});
}

View Trial::copy_as_f32(const View& view) {
  const View result = allocate(view.rows, view.cols);
  copy(view, result);
  return result;
}

View Trial::upload(int64_t rows, int64_t cols, std::span<const int32_t> values) {
  const View result{allocate_bytes(values.size_bytes()), rows, cols, cols, DType::i32};
  device_.upload(result.data, values.data(), values.size_bytes());
  return result;
}

void Trial::randomize(const View& view, float deviation) {
  if (view) fill_uniform(queue_, view, ++seed_, deviation);
}

void Trial::randomize_for_fp8(const View& view, float deviation) {
  fill_uniform(queue_, view, ++seed_, deviation, /*for_fp8=*/true);
}

void Trial::reset(const View& output) {
  output.accumulate ? fill_uniform(queue_, output, 0, 1) : map(queue_, formulas::Fill{NAN}, {&output, 1});
}

void Trial::expect(std::string name, const View& output, const View& sample, const View& expected,
                   Tolerance tolerance) {
  expectations_.push_back({std::move(name), output, sample, expected, download(expected), tolerance});
}

void Trial::reset_outputs() {
  device_.fill(stalled_.data, std::byte{0}, sizeof(int));
  for (const Expectation& expectation : expectations_) reset(expectation.output);
}

std::vector<float> Trial::download(const View& contiguous) {
  std::vector<float> values(contiguous.size());
  device_.download(values.data(), contiguous.data, values.size() * sizeof(float));
  return values;
}

std::string Trial::mismatch() {
  int gave_up = 0;
  device_.download(&gave_up, stalled(), sizeof gave_up);
  if (gave_up != 0) return "the kernel stalled on a barrier";
  for (const Expectation& expectation : expectations_) {
    if (std::string difference = mismatch_of(expectation); !difference.empty()) return difference;
  }
  return {};
}

std::string Trial::mismatch_of(const Expectation& expectation) {
  sum(queue_, {.in = expectation.output, .out = total_}, {});
  if (!std::isfinite(download(total_)[0]))
    return fmt::format("some of {} is unwritten or not finite", expectation.name);

  copy(expectation.sample, expectation.staging);
  const std::vector<float> actual = download(expectation.staging);
  const std::vector<float>& expected = expectation.values;
  // Attention's results shrink along a sequence, so one bound for all rows would miss faults in the later ones.
  constexpr size_t kNearRows = 32;
  const size_t cols = expectation.sample.cols;
  for (size_t begin = 0; begin < expected.size(); begin += kNearRows * cols) {
    const size_t end = std::min(begin + kNearRows * cols, expected.size());
    float largest = expectation.tolerance.typical;
    for (size_t i = begin; i < end; ++i) largest = std::max(largest, std::abs(expected[i]));
    for (size_t i = begin; i < end; ++i) {
      if (std::abs(actual[i] - expected[i]) <= expectation.tolerance.share * largest) continue;
      return fmt::format("an element of {} is {:.5g}, not {:.5g}", expectation.name, actual[i], expected[i]);
    }
  }
  return {};
}

float Trial::milliseconds(const std::function<void()>& work) {
  // A Stopwatch would make the device capture its graphs again.
  const auto mark = [&] {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDefault), "creating an event");
    Owned<cudaEvent_t, cudaEventDestroy> owner(event);
    check_cuda(cudaEventRecordWithFlags(event, queue_, cudaEventRecordDefault), "recording an event");
    return owner;
  };
  work();  // The GPU is busy with this one while the host queues the next.
  const auto start = mark();
  work();
  const auto end = mark();
  device_.synchronize();
  float elapsed = 0;
  check_cuda(cudaEventElapsedTime(&elapsed, start.get(), end.get()), "reading an event's time");
  return elapsed;
}

}  // namespace weft::detail::cuda
