#pragma once

#include <cstdint>
#include <string_view>

namespace weft::detail {

/// FNV-1a, which unlike std::hash is the same in every build.
inline uint64_t hash_name(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

/// A hash of two numbers, which is the same in every process.
inline uint64_t hash_combine(uint64_t first, uint64_t second) {
  const uint64_t both[] = {first, second};
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(both), sizeof both});
}

}  // namespace weft::detail
