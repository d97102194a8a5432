#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "weft/train/io/file.h"

struct XXH3_state_s;

namespace weft::detail {

/// The 64-bit XXH3 hash of a stream of bytes. It finds accidents, not tampering.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::span<const std::byte> bytes);
  Checksum& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  Checksum& add(const MappedFile& file);

  /// Sixteen digits, as `xxhsum -H3` prints them.
  std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace weft::detail
