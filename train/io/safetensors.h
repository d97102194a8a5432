#pragma once

#include <map>
#include <string>
#include <vector>

#include "weft/runtime/dtype.h"
#include "weft/train/io/file.h"
#include "weft/train/io/region.h"

namespace weft {

namespace detail {
class JsonField;
}  // namespace detail

using StringMap = std::map<std::string, std::string>;

/// A safetensors file whose header has been checked: every tensor lies within it, and they cover its data exactly.
struct SafetensorsFile {
  struct Entry {
    std::string type;  ///< Such as "F32".
    Shape shape;
    Range bytes;  ///< From the start of the file.
  };

  explicit SafetensorsFile(const std::string& path);

  detail::MappedFile file;
  std::map<std::string, Entry> entries;
  StringMap metadata;
};

namespace detail {

/// A list of extents from a file, whose product is checked to be far from overflowing.
Shape parse_shape(const JsonField& field);

}  // namespace detail

struct TensorSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::f32;

  int64_t bytes() const { return product(shape) * size_of(dtype); }
};

namespace detail {

/// How a safetensors file starts when `tensors` follow it in order, with no gaps.
std::string safetensors_header(const std::vector<TensorSpec>& tensors, StringMap metadata = {});

/// Streams tensors into a safetensors file, in pieces and in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::string& path, const std::vector<TensorSpec>& tensors, StringMap metadata = {});

  /// Stores part of a tensor, given in the tensor's own type. Pieces must not overlap.
  void write(const std::string& name, const Region& region, const std::byte* elements);
  /// Throws unless every element has been written and has reached the disk.
  void finish() const;
  /// Finishes the file, which appears only now.
  void commit();

 private:
  struct Slot {
    TensorSpec spec;
    int64_t offset;
    int64_t unwritten;
  };

  OutputFile file_;
  std::map<std::string, Slot> slots_;
};

}  // namespace detail

}  // namespace weft
