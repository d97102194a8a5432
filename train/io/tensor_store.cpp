#include "weft/train/io/tensor_store.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/convert.h"

namespace weft {

using namespace detail;

namespace {

bool regions_overlap(const Region& a, const Region& b) {
  return std::ranges::equal(a, b, [](Range x, Range y) { return std::max(x.begin, y.begin) < std::min(x.end, y.end); });
}

}  // namespace

void TensorStore::add_piece(const SafetensorsFile& file, const std::string& name, const Shape& shape,
                            const Shape& origin) {
  const auto found = file.entries.find(name);
  check(found != file.entries.end(), "{} should hold the tensor \"{}\", and doesn't.", file.file.path(), name);
  const SafetensorsFile::Entry& entry = found->second;
  Stored& stored = tensors_.try_emplace(name, Stored{shape}).first->second;

  bool fits = stored.shape == shape && entry.shape.size() == shape.size() && origin.size() == shape.size();
  Region region;
  for (size_t dim = 0; fits && dim < shape.size(); ++dim) {
    region.push_back({origin[dim], origin[dim] + entry.shape[dim]});
    fits = region.back().end <= shape[dim];
  }
  check(fits, "{} is damaged: a piece {} at {} doesn't fit \"{}\", which is {}.", file.file.path(),
        to_string(entry.shape), to_string(origin), name, to_string(stored.shape));

  for (const Piece& other : stored.pieces) {
    // The same box twice is a replica.
    if (other.region == region) return;
    if (regions_overlap(other.region, region)) {
      fail("{} and {} hold overlapping pieces of \"{}\".", other.file.path(), file.file.path(), name);
    }
  }
  stored.pieces.push_back({file.file, entry.type, std::move(region), entry.bytes.begin});
}

void TensorStore::add(const SafetensorsFile& file, const std::string& name) {
  const auto found = file.entries.find(name);
  const Shape shape = found == file.entries.end() ? Shape{} : found->second.shape;
  add_piece(file, name, shape, Shape(shape.size()));
}

void TensorStore::rename(const std::string& from, const std::string& to) {
  if (from == to) return;
  tensors_[to] = find(from);
  erase(from);
}

std::vector<std::string> TensorStore::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, stored] : tensors_) names.push_back(name);
  return names;
}

const TensorStore::Stored& TensorStore::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail("{} has no tensor \"{}\", which the model needs.", source_, name);
  return found->second;
}

void TensorStore::require(const TensorSpec& tensor) const {
  const Stored& stored = find(tensor.name);
  check(stored.shape == tensor.shape, "{}: \"{}\" has the shape {}, but the model needs {}.", source_, tensor.name,
        to_string(stored.shape), to_string(tensor.shape));
  int64_t held = 0;
  for (const Piece& piece : stored.pieces) {
    check(find_conversion(piece.type, tensor.dtype) != nullptr,
          "{}: \"{}\" is stored as {}, which weft can't read as {}.", source_, tensor.name, piece.type,
          name_of(tensor.dtype));
    held += product(shape_of(piece.region));
  }
  check(held == product(stored.shape), "{} holds {} of the {} elements of \"{}\".", source_, held,
        product(stored.shape), tensor.name);
}

void TensorStore::read(const std::string& name, const Region& region, std::byte* elements, DType dtype) const {
  for (const Piece& piece : find(name).pieces) {
    if (!regions_overlap(piece.region, region)) continue;
    const Conversion convert = find_conversion(piece.type, dtype);
    const int64_t element_size = *stored_size_of(piece.type);
    const Range needed = span_within(intersection(piece.region, region), piece.region);
    const MappedFile::Window window =
        piece.file.window(piece.offset + needed.begin * element_size, needed.size() * element_size);
    for_each_shared_run(piece.region, region, [&](int64_t from, int64_t to, int64_t count) {
      convert(window.data() + (from - needed.begin) * element_size, elements + to * size_of(dtype), count);
    });
  }
}

void TensorStore::read_in_parts(const std::string& name, const Region& region, DType dtype,
                                const std::function<void(const Region&, std::span<const std::byte>)>& take) const {
  std::unique_ptr<std::byte[]> staging;
  for (const Region& part : split_region(region)) {
    const size_t bytes = product(shape_of(part)) * size_of(dtype);
    if (!staging) staging = std::make_unique_for_overwrite<std::byte[]>(bytes);  // The first part is the largest.
    read(name, part, staging.get(), dtype);
    take(part, {staging.get(), bytes});
  }
}

void TensorStore::read(const std::string& name, const Region& region, const Tensor& destination) const {
  check(destination.contiguous() && destination.size() == product(shape_of(region)),
        "a piece {} of \"{}\" needs a contiguous tensor of that size, not {}.", to_string(shape_of(region)), name,
        to_string(destination.shape()));
  std::byte* next = destination.data();
  read_in_parts(name, region, destination.dtype(), [&](const Region&, std::span<const std::byte> elements) {
    destination.device().upload(next, elements.data(), elements.size());
    next += elements.size();
  });
  ++destination.buffer()->writes;
}

std::string TensorStore::fingerprint(const std::vector<std::string>& names) const {
  Checksum checksum;
  for (const std::string& name : names) {
    const std::vector<Region> parts = split_region(whole_region(shape(name)), 1 << 14);
    if (parts.empty()) continue;
    for (const Region& part : {parts.front(), parts.back()}) {
      std::vector<std::byte> elements(product(shape_of(part)) * sizeof(float));
      read(name, part, elements.data(), DType::f32);
      checksum.add(elements);
    }
  }
  return checksum.hex();
}

}  // namespace weft
