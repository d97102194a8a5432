#include "weft/analysis/hardware.h"

#include <algorithm>
#include <map>

#include "weft/runtime/error.h"
#include "weft/train/io/file.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

namespace {

/// The rate of several cases run in turn.
class MeanRate {
 public:
  void add(double rate, double work = 1) {
    work_ += work;
    seconds_ += work / rate;
  }
  double get() const { return work_ > 0 ? work_ / seconds_ : 0; }

 private:
  double work_ = 0;
  double seconds_ = 0;
};

/// The cases of the benchmarks, which are named like "gemm_forward/2048x512x1024/bf16" and "all_gather/dp=2/4096".
class Measurements {
 public:
  void add(const JsonField& run) {
    const std::string& name = run["name"].string();
    if (run["aggregate_name"] || run["error_occurred"] || name.starts_with("fused_")) return;
    // Rates such as that of "documents_attention" depend on the masks, which a plan doesn't know.
    if (name.find("_attention") != std::string::npos) return;
    const auto rate = [&](const char* counter) { return 1e9 * run[counter].number(1e-12, 1e12); };
    const bool bf16 = name.find("/bf16") != std::string::npos;
    if (name.starts_with("gemm_")) {
      gemm_[bf16].add(rate("GFLOP/s"));
    } else if (name.starts_with("attention_backward")) {
      // The benchmark counts the scores that it computes again as a fifth product. A program has four, to forward's
      // two.
      attention_[bf16].add(rate("GFLOP/s") * 4 / 5, 2);
    } else if (name.starts_with("attention")) {
      attention_[bf16].add(rate("GFLOP/s"));
    } else if (name.starts_with("all_gather/") || name.starts_with("reduce_scatter/")) {
      const double bytes = run["bytes"].number(1, 1e18);
      collectives_[bytes].rate.add(rate("busbw_GB/s"));
      collectives_[bytes].per_second.add(rate("algbw_GB/s") / bytes);
    } else if (run["GB/s"]) {
      memory_.add(rate("GB/s"));
    }
  }

  bool has_kernels() const { return memory_.get() > 0; }
  double memory_rate() const { return memory_.get(); }
  FlopRates flop_rates(bool bf16) const { return {gemm_[bf16].get(), attention_[bf16].get()}; }

  /// The largest size shows the bandwidth, and the smallest the latency.
  Link link() const {
    if (collectives_.empty()) return {.bytes_per_second = 0};
    return {collectives_.rbegin()->second.rate.get(), 1 / collectives_.begin()->second.per_second.get()};
  }

 private:
  struct Size {
    MeanRate rate, per_second;
  };

  MeanRate gemm_[2], attention_[2], memory_;
  std::map<double, Size> collectives_;
};

}  // namespace

std::optional<Hardware> hardware_preset(std::string_view name) {
  constexpr size_t kUsableMemory = size_t{79} << 30;
  if (name == "h100") {
    return Hardware{.name = "H100",
                    .device = DeviceKind::cuda,
                    .memory_bytes = kUsableMemory,
                    .f32 = {45e12, 20e12},
                    .bf16 = {650e12, 400e12},
                    .memory_bytes_per_second = 2.5e12,
                    .instruction_seconds = 2e-6,
                    .within_host = {350e9, 8e-6},
                    .between_hosts = {45e9, 15e-6}};
  }
  if (name == "a100") {
    return Hardware{.name = "A100",
                    .device = DeviceKind::cuda,
                    .memory_bytes = kUsableMemory,
                    .f32 = {17e12, 8e12},
                    .bf16 = {250e12, 160e12},
                    .memory_bytes_per_second = 1.6e12,
                    .instruction_seconds = 2e-6,
                    .within_host = {220e9, 8e-6},
                    .between_hosts = {22e9, 15e-6}};
  }
  return std::nullopt;
}

Hardware measured_hardware(const std::vector<std::string>& files, DeviceKind device) {
  constexpr int64_t kMostBytes = 64 << 20;
  Measurements measurements;
  for (const std::string& file : files) {
    for (const JsonField& run : JsonField::parse(read_file(file, kMostBytes), file)["benchmarks"].elements()) {
      measurements.add(run);
    }
  }
  check(measurements.has_kernels(),
        "the benchmark results have no rates of kernels; add a file from `kernels_bench --benchmark_out=FILE`.");
  return {.name = "the measured hardware",
          .device = device,
          .f32 = measurements.flop_rates(false),
          .bf16 = measurements.flop_rates(true),
          .memory_bytes_per_second = measurements.memory_rate(),
          .within_host = measurements.link(),
          .between_hosts = measurements.link()};
}

}  // namespace weft
