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

/// "h100" or "a100": SXM with 80 GB, NVLink, and a network adapter for each GPU. Their rates are assumed, not measured.
std::optional<Hardware> hardware_preset(std::string_view name);

/// The rates in the JSON files that kernels_bench and collectives_bench write (--benchmark_out), which should be run
/// with as many ranks on each host as the job will have. Both links get the one that was measured; memory is left at 0.
Hardware measured_hardware(const std::vector<std::string>& files, DeviceKind device);

}  // namespace weft
