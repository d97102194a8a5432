#include "weft/train/io/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "weft/runtime/error.h"
#include "weft/train/io/convert.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
const char* const kMetadataKey = "__metadata__";

SafetensorsFile::Entry parse_entry(const JsonField& field, int64_t data_start) {
  SafetensorsFile::Entry entry{.type = field["dtype"].string()};
  const std::optional<int64_t> element_size = stored_size_of(entry.type);
  if (!element_size) field["dtype"].refuse("weft knows no such type");
  entry.shape = parse_shape(field["shape"]);

  const std::vector<JsonField> offsets = field["data_offsets"].elements();
  if (offsets.size() != 2) field["data_offsets"].refuse("it must have a beginning and an end");
  entry.bytes = {data_start + offsets[0].integer(0, INT64_MAX / 2), data_start + offsets[1].integer(0, INT64_MAX / 2)};
  const int64_t bytes = product(entry.shape) * *element_size;
  if (entry.bytes.size() != bytes) field["data_offsets"].refuse(fmt::format("its shape and type take {} bytes", bytes));
  return entry;
}

void check_coverage(const SafetensorsFile& parsed, int64_t data_start) {
  std::vector<std::pair<int64_t, int64_t>> extents;
  extents.reserve(parsed.entries.size());
  for (const auto& [name, entry] : parsed.entries) extents.emplace_back(entry.bytes.begin, entry.bytes.end);
  std::sort(extents.begin(), extents.end());
  int64_t covered = data_start;
  for (const auto& [begin, end] : extents) {
    check(begin == covered, "{} is damaged: its tensors {} at byte {}.", parsed.file.path(),
          begin < covered ? "overlap" : "leave a gap", std::min(begin, covered));
    covered = end;
  }
  check(covered == parsed.file.size(), "{} is {}: it has {} bytes, and its header describes {}. Copy it again.",
        parsed.file.path(), covered > parsed.file.size() ? "cut short" : "damaged", parsed.file.size(), covered);
}

}  // namespace

Shape detail::parse_shape(const JsonField& field) {
  constexpr size_t kMaxDimensions = 16;
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  Shape shape;
  int64_t room = kMaxElements;
  for (const JsonField& extent : field.elements()) {
    shape.push_back(extent.integer(0, kMaxElements));
    room /= std::max<int64_t>(shape.back(), 1);
    if (room == 0 || shape.size() > kMaxDimensions) field.refuse("no tensor is that large");
  }
  return shape;
}

SafetensorsFile::SafetensorsFile(const std::string& path) : file(path) {
  check(!file.head(23).starts_with("version https://git-lfs"),
        "{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.", path);
  const auto length = file.number_at<uint64_t>(0);
  check(length <= kMaxHeaderBytes, "{} is not a safetensors file: its header claims {} bytes, and the limit is {}.",
        path, length, kMaxHeaderBytes);
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  const JsonField header =
      JsonField::parse(file.window(kLengthBytes, data_start - kLengthBytes).text(), "the header of " + path);

  for (const auto& [name, field] : header.members()) {
    if (name != kMetadataKey) {
      entries[name] = parse_entry(field, data_start);
    } else if (field) {
      for (const auto& [key, value] : field.members()) metadata[key] = value.string();
    }
  }
  check_coverage(*this, data_start);
}

std::string detail::safetensors_header(const std::vector<TensorSpec>& tensors, StringMap metadata) {
  metadata["format"] = "pt";
  nlohmann::json header = {{kMetadataKey, metadata}};
  int64_t offset = 0;
  for (const TensorSpec& tensor : tensors) {
    check(!header.contains(tensor.name), "two tensors are named \"{}\"; a file needs distinct names.", tensor.name);
    header[tensor.name] = {{"dtype", stored_name_of(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up<size_t>(text.size(), kLengthBytes), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

SafetensorsWriter::SafetensorsWriter(const std::string& path, const std::vector<TensorSpec>& tensors,
                                     StringMap metadata)
    : file_(path) {
  const std::string header = safetensors_header(tensors, std::move(metadata));
  file_.write(0, std::as_bytes(std::span(header)));
  int64_t offset = std::ssize(header);
  for (const TensorSpec& tensor : tensors) {
    slots_[tensor.name] = {tensor, offset, product(tensor.shape)};
    offset += tensor.bytes();
  }
}

void SafetensorsWriter::write(const std::string& name, const Region& region, const std::byte* elements) {
  const auto found = slots_.find(name);
  check(found != slots_.end(), "the file being written has no tensor \"{}\".", name);
  Slot& slot = found->second;
  const Region whole = whole_region(slot.spec.shape);
  check(region.size() == whole.size() && intersection(region, whole) == region,
        "a piece {} lies outside \"{}\", which is {}.", to_string(shape_of(region)), name, to_string(slot.spec.shape));

  const int64_t size = size_of(slot.spec.dtype);
  for_each_shared_run(region, whole, [&](int64_t from, int64_t to, int64_t count) {
    file_.write(slot.offset + to * size, std::span(elements + from * size, count * size));
    slot.unwritten -= count;
  });
}

void SafetensorsWriter::finish() const {
  for (const auto& [name, slot] : slots_) {
    const int64_t size = product(slot.spec.shape);
    check(slot.unwritten == 0, "\"{}\" has {} elements, and {} were written.", name, size, size - slot.unwritten);
  }
  file_.sync();
}

void SafetensorsWriter::commit() {
  finish();
  file_.commit();
}

}  // namespace weft
