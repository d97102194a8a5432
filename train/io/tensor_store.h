#pragma once

#include <map>
#include <string>
#include <vector>

#include "weft/runtime/tensor.h"
#include "weft/train/io/safetensors.h"

namespace weft {

/// Named tensors on disk, each in one or more pieces that may lie in different files. Any region of one can be read
/// without touching the rest, which is what lets any mesh load what any other has saved.
class TensorStore {
 public:
  struct Place {
    detail::MappedFile file;
    int64_t offset = 0;
  };
  struct Piece {
    detail::Region region;
    /// Says where this piece of the named tensor lies. It is called only to read the piece, and by any thread.
    std::function<Place(const std::string& name)> find;
  };

  /// `source` is what errors call the store.
  explicit TensorStore(std::string source = {}) : source_(std::move(source)) {}

  /// Adds tensors that all have this shape and stored type, such as "F32", and are cut into the same pieces.
  void add(const std::vector<std::string>& names, const Shape& shape, const std::string& type,
           std::vector<Piece> pieces);
  /// Adds the entry `name` of `file` as a whole tensor.
  void add(const SafetensorsFile& file, const std::string& name);
  /// Adds, or replaces, `name` as some rows of the tensor `from` or of its transpose. In a stack of matrices, they are
  /// rows of each. Nothing is read.
  void add_rows(const std::string& name, const std::string& from, Range rows, bool transposed);
  /// Adds, or replaces, `name` as a stack of these tensors along a new first dimension. They must have one shape and
  /// type, and not come from `add_rows`. Nothing is read.
  void add_stack(const std::string& name, const std::vector<std::string>& parts);
  /// Adds all the tensors of `other`, in place of any with the same names.
  void update(const TensorStore& other);
  void rename(const std::string& from, const std::string& to);
  void erase(const std::string& name) { tensors_.erase(name); }

  const std::string& source() const { return source_; }
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  const Shape& shape(const std::string& name) const { return find(name).shape; }
  /// Whether the files have the tensor in f32, and not in a type of fewer bits.
  bool holds_f32(const std::string& name) const { return find(name).type == "F32"; }
  /// Throws if a file that holds the tensor has been written to since it was opened.
  void check_unchanged(const std::string& name) const;

  /// Throws unless the store holds every element of a tensor of this name and shape, in a type that converts to its
  /// own.
  void require(const TensorSpec& tensor) const;
  /// Copies `region` of a tensor that `require` has accepted to host memory, as `dtype`.
  void read(const std::string& name, const detail::Region& region, std::byte* elements, DType dtype) const;
  /// The same through a small buffer: calls `take` with one part of the region after another.
  void read_in_parts(const std::string& name, const detail::Region& region, DType dtype,
                     const std::function<void(const detail::Region&, std::span<const std::byte>)>& take) const;
  /// Overwrites `destination`, which is contiguous, with `region` of the tensor.
  void read(const std::string& name, const detail::Region& region, const Tensor& destination) const;

  /// A hash of a few rows of each of these float tensors, which tells sets of weights apart without reading them.
  std::string fingerprint(const std::vector<std::string>& names) const;

 private:
  struct Stored {
    std::string first_name;  ///< What its pieces know it by.
    Shape shape;
    std::string type;
    std::shared_ptr<const std::vector<Piece>> pieces;
    int64_t elements_held = 0;
    bool transposed = false;  ///< The pieces are those of the tensor's transpose.
    Shape origin = {};        ///< Where it starts among the pieces, if it is only some rows of what they hold.

    /// A region of the tensor, as the pieces count their indices.
    detail::Region in_pieces(detail::Region region) const;
  };

  const Stored& find(const std::string& name) const;

  std::string source_;
  std::map<std::string, Stored> tensors_;
};

namespace detail {
/// The dimension that counts the rows of a vector, a matrix, or each matrix in a stack.
inline size_t row_dim(size_t ndim) { return ndim < 2 ? 0 : ndim - 2; }
}  // namespace detail

}  // namespace weft
