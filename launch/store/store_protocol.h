#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "weft/launch/store/store.h"

/// The part of the protocol of PyTorch's TCPStore that weft speaks. A request is an opcode and its arguments, in native
/// byte order; a blob is a 64-bit length and that many bytes.
namespace weft::detail::process::protocol {

enum class Opcode : uint8_t {
  validate = 0,     ///< kMagic. First on every connection.
  set = 1,          ///< Key, value.
  compare_set = 2,  ///< Key, the expected value (empty for an absent key), the new one. Replies with the value.
  get = 3,          ///< Key. Replies with the value.
  check = 5,        ///< A 64-bit count, that many keys. Replies with a Presence.
  erase = 8,        ///< Key. Replies with the 64-bit number erased.
};

enum class Presence : uint8_t { present = 0, absent = 1 };

inline constexpr uint32_t kMagic = 0x3C85F7CE;
inline constexpr size_t kMaxKeyBytes = 8 << 10;
inline constexpr size_t kMaxValueBytes = 8 << 20;

/// A StoreServer holds the name of its job under this key. PyTorch's store has no such key.
inline constexpr std::string_view kJobKey = "/weft/job";
inline std::string key_prefix(const std::string& job) { return "/weft/" + job_digest(job) + "/"; }

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

inline std::string blob(std::string_view bytes) { return bytes_of<uint64_t>(bytes.size()).append(bytes); }

}  // namespace weft::detail::process::protocol
