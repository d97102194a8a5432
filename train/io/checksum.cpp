#include "weft/train/io/checksum.h"

#include <xxhash.h>

#include <algorithm>

#include "weft/runtime/error.h"

namespace weft::detail {

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  check(XXH3_64bits_reset(state_.get()) == XXH_OK, "out of memory for a checksum.");
}

Checksum& Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Checksum& Checksum::add(const MappedFile& file) {
  constexpr int64_t kBlock = 4 << 20;
  for (int64_t offset = 0; offset < file.size(); offset += kBlock) {
    add(file.window(offset, std::min(kBlock, file.size() - offset)).text());
  }
  return *this;
}

std::string Checksum::hex() const { return fmt::format("{:016x}", XXH3_64bits_digest(state_.get())); }

}  // namespace weft::detail
