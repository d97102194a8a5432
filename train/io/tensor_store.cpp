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

void TensorStore::add(const std::vector<std::string>& names, const Shape& shape, const std::string& type,
                      std::vector<Piece> pieces) {
  // In order of their first rows, a piece can only overlap those that follow it closely.
  const auto rows = [](const Piece& piece) { return piece.region.empty() ? Range{0, 1} : piece.region[0]; };
  std::ranges::stable_sort(pieces, {}, [&](const Piece& piece) { return rows(piece).begin; });
  const auto distinct = std::make_shared<std::vector<Piece>>();
  int64_t held = 0;
  for (auto piece = pieces.begin(); piece != pieces.end() && !names.empty(); ++piece) {
    bool is_replica = false;
    for (auto other = piece + 1; other != pieces.end() && rows(*other).begin < rows(*piece).end; ++other) {
      if (other->region == piece->region) {
        is_replica = true;
      } else if (regions_overlap(other->region, piece->region)) {
        fail("{} holds overlapping pieces of \"{}\".", source_, names[0]);
      }
    }
    if (is_replica) continue;
    held += product(shape_of(piece->region));
    distinct->push_back(std::move(*piece));
  }
  for (const std::string& name : names) tensors_[name] = {name, shape, type, distinct, held};
}

void TensorStore::add(const SafetensorsFile& file, const std::string& name) {
  const auto found = file.entries.find(name);
  check(found != file.entries.end(), "{} should hold the tensor \"{}\", and doesn't.", file.file.path(), name);
  const auto& [type, shape, bytes] = found->second;
  const auto find = [place = Place{file.file, bytes.begin}](const std::string& /*name*/) { return place; };
  add({name}, shape, type, {Piece{whole_region(shape), find}});
}

Region TensorStore::Stored::in_pieces(Region region) const {
  if (transposed) std::swap(region[0], region[1]);
  for (size_t dim = 0; dim < origin.size(); ++dim)
    region[dim] = {origin[dim] + region[dim].begin, origin[dim] + region[dim].end};
  return region;
}

void TensorStore::add_rows(const std::string& name, const std::string& from, Range rows, bool transposed) {
  Stored stored = find(from);
  if (transposed) {
    std::swap(stored.shape.at(0), stored.shape.at(1));
    stored.transposed = !stored.transposed;
  }
  const int64_t missing = product(stored.shape) - stored.elements_held;
  const size_t dim = row_dim(stored.shape.size());
  stored.shape.at(dim) = rows.size();
  stored.elements_held = product(stored.shape) - missing;
  stored.origin.resize(stored.shape.size());
  stored.origin[stored.transposed ? 1 : dim] += rows.begin;
  tensors_[name] = std::move(stored);
}

void TensorStore::add_stack(const std::string& name, const std::vector<std::string>& parts) {
  const Stored first = find(parts.at(0));
  std::vector<Piece> pieces;
  for (int64_t index = 0; index < std::ssize(parts); ++index) {
    const Stored& part = find(parts[index]);
    check(part.origin.empty(), "\"{}\" is only some rows of a tensor, so it can't be stacked.", parts[index]);
    check(part.shape == first.shape && part.type == first.type,
          R"({}: "{}" is {} {} and "{}" is {} {}; save them again with one shape and type.)", source_, parts[0],
          first.type, to_string(first.shape), parts[index], part.type, to_string(part.shape));
    for (const Piece& piece : *part.pieces) {
      const auto find_part = [locate = piece.find, own = part.first_name](const std::string& /*stack*/) {
        return locate(own);
      };
      pieces.push_back({stacked_at(index, piece.region), find_part});
    }
  }
  Shape shape = first.shape;
  shape.insert(shape.begin(), std::ssize(parts));
  add({name}, shape, first.type, std::move(pieces));
}

void TensorStore::update(const TensorStore& other) {
  for (const auto& [name, stored] : other.tensors_) tensors_[name] = stored;
}

void TensorStore::check_unchanged(const std::string& name) const {
  const Stored& stored = find(name);
  for (const Piece& piece : *stored.pieces) piece.find(stored.first_name).file.check_unchanged();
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
  check(find_conversion(stored.type, tensor.dtype) != nullptr,
        "{}: \"{}\" is stored as {}, which weft can't read as {}.", source_, tensor.name, stored.type,
        name_of(tensor.dtype));
  check(stored.elements_held == product(stored.shape), "{} holds {} of the {} elements of \"{}\".", source_,
        stored.elements_held, product(stored.shape), tensor.name);
}

void TensorStore::read(const std::string& name, const Region& region, std::byte* elements, DType dtype) const {
  const Stored& stored = find(name);
  const Region wanted = stored.in_pieces(region);
  std::vector<std::byte> turned(stored.transposed ? product(shape_of(region)) * size_of(dtype) : 0);
  std::byte* const target = stored.transposed ? turned.data() : elements;
  for (const Piece& piece : *stored.pieces) {
    if (!regions_overlap(piece.region, wanted)) continue;
    const Conversion convert = find_conversion(stored.type, dtype);
    const int64_t element_size = *stored_size_of(stored.type);
    const Range needed = span_within(intersection(piece.region, wanted), piece.region);
    const Place place = piece.find(stored.first_name);
    const MappedFile::Window window =
        place.file.window(place.offset + needed.begin * element_size, needed.size() * element_size);
    for_each_shared_run(piece.region, wanted, [&](int64_t from, int64_t to, int64_t count) {
      convert(window.data() + (from - needed.begin) * element_size, target + to * size_of(dtype), count);
    });
  }
  if (stored.transposed) transpose_elements(wanted, target, elements, size_of(dtype));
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
