#pragma once

#include <fmt/format.h>

#include <string>

namespace weft::detail {

/// "512 B", "3.5 KiB", "78.2 GiB"
inline std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const char* prefix = "KMGTPE";
  double number = static_cast<double>(bytes) / 1024;
  for (; number >= 1024; number /= 1024) ++prefix;
  return fmt::format("{:.{}f} {}iB", number, number < 10 ? 2 : 1, *prefix);
}

}  // namespace weft::detail
