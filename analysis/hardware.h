#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "weft/runtime/device.h"

namespace weft {

/// One rank's sustained rates of arithmetic in one type, in FLOP/s.
struct FlopRates {
  double gemm = 0;
  double attention = 0;
  double peak = 0;  ///< The maker's figure for dense products, which MFU is a share of. 0 if unknown.
};

struct Link {
  double bytes_per_second = INFINITY;  ///< For one rank, in one direction.
  double latency = 0;                  ///< Seconds that a collective of two ranks takes at least.
};

/// What an estimate and a search need to know about the machines.
struct Hardware {
  std::string name;
  DeviceKind device = DeviceKind::cpu;
  size_t memory_bytes = 0;  ///< For each rank.
  int devices_per_host = 8;

  FlopRates f32;
  FlopRates bf16;
  double memory_bytes_per_second = INFINITY;
  double instruction_seconds = 0;  ///< On top of each instruction's work.
  Link within_host;
  Link between_hosts;
};

/// One of `hardware_preset_names`, in either case. Memory and peaks are the makers'; the other rates are assumed.
std::optional<Hardware> hardware_preset(std::string_view name);
/// "h100, h200, ..."
std::string hardware_preset_names();

/// The rates in the JSON files that kernels_bench and collectives_bench write (--benchmark_out), which should be run
/// with as many ranks on each host as the job will have. Both links get the one that was measured; memory is left at 0.
Hardware measured_hardware(const std::vector<std::string>& files, DeviceKind device);

}  // namespace weft
