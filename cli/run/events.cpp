#include "weft/cli/run/events.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>

#include "weft/train/io/file.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr std::string_view kEventFileStart = "events.out.tfevents.";

constexpr std::array<uint32_t, 256> kCrc32cTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ ((table[byte] & 1) * 0x82f63b78);
  }
  return table;
}();

template <class Number>
std::string little_endian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string with_masked_crc(const std::string& bytes) {
  uint32_t crc = UINT32_MAX;
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ kCrc32cTable[(crc ^ byte) & 0xff];
  return bytes + little_endian<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// A field starts with its number and its wire type.
std::string field(unsigned number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(unsigned number, double value) { return varint(number << 3 | 1) + little_endian(value); }
std::string field(unsigned number, float value) { return varint(number << 3 | 5) + little_endian(value); }
std::string field(unsigned number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// The numbers of the fields, from TensorBoard's event.proto and summary.proto.
constexpr unsigned kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr unsigned kSummaryValue = 1, kValueTag = 1, kSimpleValue = 2, kSessionStatus = 1;

std::string event(int64_t step, const std::string& contents) {
  const std::string payload = field(kWallTime, unix_seconds()) + field(kStep, step) + contents;
  return with_masked_crc(little_endian<uint64_t>(payload.size())) + with_masked_crc(payload);
}

}  // namespace

std::string new_event_file(const std::string& folder, const std::string& run) {
  auto seconds = static_cast<int64_t>(unix_seconds());
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(kEventFileStart)) continue;
    uint32_t earlier = 0;
    std::from_chars(name.data() + kEventFileStart.size(), name.data() + name.size(), earlier);
    seconds = std::max(seconds, int64_t{earlier} + 1);
  }
  return fmt::format("{}/{}{:010}.weft.{}.{}", folder, kEventFileStart, seconds, getpid(), run);
}

bool has_other_events(const std::string& folder, const std::string& run) {
  // Only the newest counts, so that a run that has taken the folder over may also resume in it.
  std::string newest;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with(kEventFileStart)) newest = std::max(newest, name);
  }
  return !newest.empty() && !newest.ends_with("." + run);
}

std::string event_file_header() { return event(0, field(kFileVersion, std::string("brain.Event:2"))); }

std::string restart_event(int64_t step) {
  constexpr int64_t kStart = 1;
  return event(step, field(kSessionLog, field(kSessionStatus, kStart)));
}

std::string scalars_event(const Record& record) {
  std::string summary;
  for (const auto& [name, value] : record.values) {
    summary += field(kSummaryValue, field(kValueTag, name) + field(kSimpleValue, static_cast<float>(value)));
  }
  return event(record.step, field(kSummary, summary));
}

}  // namespace weft::cli
