#pragma once

#include "weft/analysis/hardware.h"
#include "weft/analysis/memory.h"
#include "weft/cli/setup.h"

namespace weft::cli {

/// For a run whose largest rank needs `memory`, which is more than the hardware has. Says what takes the room, and
/// lists options that would fit: on the same mesh or the same devices, or else with a shorter sequence or more devices.
std::string advise(const RunSetup& setup, const Hardware& hardware, const MemoryUse& memory);

}  // namespace weft::cli
