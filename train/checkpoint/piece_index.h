#pragma once

#include <map>
#include <string>
#include <vector>

#include "weft/train/io/tensor_store.h"

namespace weft::detail {

/// Which shard file of a checkpoint holds which box of each tensor, so that a rank need only open the files that it
/// reads from. Tensors that are cut alike, as those of a model's layers are, share one list of boxes. The index thus
/// grows with the number of ranks plus the number of tensors, and not with their product.
class PieceIndex {
 public:
  static constexpr int kVersion = 1;
  static constexpr const char* kFileName = "rank-index.json";
  /// The attribute of the manifest that has the file's checksum.
  static constexpr const char* kAttribute = "weft.index";

  /// The key and value in a shard file's metadata that place its entry `name` in the whole tensor.
  static StringMap::value_type describe_piece(const std::string& name, const Shape& shape, const Region& region);

  /// Adds the pieces in the header of `file`, which is the manifest's shard number `shard`.
  void add_shard(const SafetensorsFile& file, int64_t shard);
  /// Adds the pieces in what `to_json` gave for other shards.
  void add_json(const JsonField& index);
  std::string to_json() const;

  /// The tensors in the shard files at `paths`. Each file is opened when it is first read from, unless `open_now`.
  TensorStore open(const std::string& source, const std::vector<std::string>& paths, bool open_now) const;

 private:
  struct Box {
    int64_t shard = 0;
    Region region;
  };
  /// How a tensor is stored.
  struct Tiling {
    Shape shape;
    std::string type;
    std::vector<size_t> boxes;  ///< Indices into `boxes_`.

    auto operator<=>(const Tiling&) const = default;
  };

  void add(const std::string& name, const Tiling& part);
  std::map<Tiling, std::vector<std::string>> names_by_tiling() const;

  std::vector<Box> boxes_;
  std::map<std::string, Tiling> tensors_;
};

}  // namespace weft::detail
