#include "weft/analysis/hardware.h"

#include <algorithm>
#include <cctype>
#include <cstring>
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
    // Rates such as that of "documents_attention" depend on the masks, and the experts' on the routing. A plan knows
    // neither.
    if (name.find("_attention") != std::string::npos || name.starts_with("experts_")) return;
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
    } else if (run["GB/s"] && run["GB/s"].number(0, 1e12) > 0) {  // The thin and the 8-bit products have none.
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

struct Card {
  std::string_view option, name;
  size_t usable_gibibytes;  ///< What nvidia-smi shows, less about one for the driver.
  FlopRates f32, bf16;
  double memory_bytes_per_second, within_host, between_hosts;
};

// The first four are SXM cards, with NVLink and a network adapter each. The last two share PCIe 4.0, and their host's
// adapters. bf16 peaks are for sums in f32, which on an RTX 4090 run at half the rate of its headline figure.
constexpr Card kCards[] = {
    {"h100", "H100", 79, {45e12, 20e12, 67e12}, {650e12, 400e12, 989e12}, 2.5e12, 350e9, 45e9},
    {"h200", "H200", 139, {45e12, 20e12, 67e12}, {650e12, 400e12, 989e12}, 3.6e12, 350e9, 45e9},
    {"a100", "A100", 79, {17e12, 8e12, 19.5e12}, {250e12, 160e12, 312e12}, 1.6e12, 220e9, 22e9},
    {"a100-40gb", "A100 40 GB", 39, {17e12, 8e12, 19.5e12}, {250e12, 160e12, 312e12}, 1.25e12, 220e9, 22e9},
    {"l40s", "L40S", 44, {45e12, 20e12, 91.6e12}, {230e12, 150e12, 362e12}, 0.68e12, 15e9, 6e9},
    {"rtx4090", "RTX 4090", 23, {50e12, 20e12, 82.6e12}, {145e12, 110e12, 165e12}, 0.8e12, 10e9, 1.5e9},
};

/// "RTX 4090" and "rtx-4090" are both "rtx4090".
std::string letters_and_digits(std::string_view name) {
  std::string kept;
  for (const unsigned char c : name) {
    if (std::strchr(" -_", c) == nullptr) kept += static_cast<char>(std::tolower(c));
  }
  return kept;
}

}  // namespace

std::optional<Hardware> hardware_preset(std::string_view name) {
  for (const Card& card : kCards) {
    if (letters_and_digits(card.option) != letters_and_digits(name)) continue;
    return Hardware{.name = std::string(card.name),
                    .device = DeviceKind::cuda,
                    .memory_bytes = card.usable_gibibytes << 30,
                    .f32 = card.f32,
                    .bf16 = card.bf16,
                    .memory_bytes_per_second = card.memory_bytes_per_second,
                    .instruction_seconds = 2e-6,
                    .within_host = {card.within_host, 8e-6},
                    .between_hosts = {card.between_hosts, 15e-6}};
  }
  return std::nullopt;
}

std::string hardware_preset_names() {
  std::string names;
  for (const Card& card : kCards) names.append(names.empty() ? "" : ", ").append(card.option);
  return names;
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
