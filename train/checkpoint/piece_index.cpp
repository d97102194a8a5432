#include "weft/train/checkpoint/piece_index.h"

#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>

#include "weft/runtime/error.h"
#include "weft/train/io/json.h"

namespace weft::detail {
namespace {

std::string piece_key(const std::string& name) { return "piece:" + name; }

Shape origin_of(const Region& region) {
  Shape origin;
  for (const Range& range : region) origin.push_back(range.begin);
  return origin;
}

Region parse_box(const JsonField& origin_field, const Shape& extents, const Shape& whole) {
  const Shape origin = parse_shape(origin_field);
  bool fits = origin.size() == whole.size() && extents.size() == whole.size();
  Region region;
  for (size_t dim = 0; fits && dim < whole.size(); ++dim) {
    region.push_back({origin[dim], origin[dim] + extents[dim]});
    fits = region.back().end <= whole[dim];
  }
  if (fits) return region;
  origin_field.refuse(fmt::format("a piece {} there doesn't fit a tensor {}", to_string(extents), to_string(whole)));
}

/// A shard file whose header is read when it is first needed, by any thread.
class ShardFile {
 public:
  explicit ShardFile(std::string path) : path_(std::move(path)) {}

  const SafetensorsFile& open() {
    const std::lock_guard lock(mutex_);
    return file_ ? *file_ : file_.emplace(path_);
  }

  TensorStore::Place find(const std::string& name, const std::string& type, const Region& region) {
    const SafetensorsFile& shard = open();
    const auto entry = shard.entries.find(name);
    check(entry != shard.entries.end() && entry->second.type == type && entry->second.shape == shape_of(region),
          "{} lacks the piece of \"{}\" that the checkpoint's index gives it.", path_, name);
    return {shard.file, entry->second.bytes.begin};
  }

 private:
  std::string path_;
  std::mutex mutex_;
  std::optional<SafetensorsFile> file_;
};

}  // namespace

StringMap::value_type PieceIndex::describe_piece(const std::string& name, const Shape& shape, const Region& region) {
  return {piece_key(name),
          fmt::format(R"({{"shape": {}, "origin": {}}})", to_string(shape), to_string(origin_of(region)))};
}

void PieceIndex::add(const std::string& name, const Tiling& part) {
  Tiling& tiling = tensors_.try_emplace(name, Tiling{part.shape, part.type}).first->second;
  if (tiling.shape != part.shape || tiling.type != part.type) {
    fail("a checkpoint's shards disagree about \"{}\": it is {} {} in one, and {} {} in another.", name, tiling.type,
         to_string(tiling.shape), part.type, to_string(part.shape));
  }
  tiling.boxes.insert(tiling.boxes.end(), part.boxes.begin(), part.boxes.end());
}

void PieceIndex::add_shard(const SafetensorsFile& file, int64_t shard) {
  std::map<std::tuple<std::string, Shape, std::string>, Tiling> parsed;
  for (const auto& [name, entry] : file.entries) {
    const auto description = file.metadata.find(piece_key(name));
    check(description != file.metadata.end(), "{} doesn't say where its \"{}\" belongs.", file.file.path(), name);
    const auto [part, is_new] = parsed.try_emplace({description->second, entry.shape, entry.type});
    if (is_new) {
      const JsonField piece = JsonField::parse(description->second, file.file.path());
      part->second = {parse_shape(piece["shape"]), entry.type, {boxes_.size()}};
      boxes_.push_back({shard, parse_box(piece["origin"], entry.shape, part->second.shape)});
    }
    add(name, part->second);
  }
}

void PieceIndex::add_json(const JsonField& index) {
  index["version"].integer(1, kVersion);
  for (const JsonField& group : index["groups"].elements()) {
    Tiling part{parse_shape(group["shape"]), group["dtype"].string()};
    for (const JsonField& piece : group["pieces"].elements()) {
      part.boxes.push_back(boxes_.size());
      boxes_.push_back(
          {piece["shard"].integer(0, INT32_MAX), parse_box(piece["origin"], parse_shape(piece["shape"]), part.shape)});
    }
    for (const JsonField& name : group["tensors"].elements()) add(name.string(), part);
  }
}

std::map<PieceIndex::Tiling, std::vector<std::string>> PieceIndex::names_by_tiling() const {
  std::map<Tiling, std::vector<std::string>> groups;
  for (const auto& [name, tiling] : tensors_) groups[tiling].push_back(name);
  return groups;
}

std::string PieceIndex::to_json() const {
  nlohmann::json groups = nlohmann::json::array();
  for (const auto& [tiling, names] : names_by_tiling()) {
    nlohmann::json pieces = nlohmann::json::array();
    for (const size_t box : tiling.boxes) {
      const auto& [shard, region] = boxes_[box];
      pieces.push_back({{"shard", shard}, {"origin", origin_of(region)}, {"shape", shape_of(region)}});
    }
    groups.push_back({{"tensors", names}, {"shape", tiling.shape}, {"dtype", tiling.type}, {"pieces", pieces}});
  }
  return nlohmann::json{{"version", kVersion}, {"groups", groups}}.dump() + "\n";
}

TensorStore PieceIndex::open(const std::string& source, const std::vector<std::string>& paths, bool open_now) const {
  std::vector<std::shared_ptr<ShardFile>> files;
  files.reserve(paths.size());
  for (const std::string& path : paths) {
    files.push_back(std::make_shared<ShardFile>(path));
    if (open_now) files.back()->open();
  }
  TensorStore store(source);
  for (const auto& [tiling, names] : names_by_tiling()) {
    std::vector<TensorStore::Piece> pieces;
    for (const size_t box : tiling.boxes) {
      const Box& found = boxes_[box];
      check(found.shard < std::ssize(files), "the index of {} names a shard that its manifest doesn't.", source);
      const auto find = [file = files[found.shard], type = tiling.type,
                         region = found.region](const std::string& name) { return file->find(name, type, region); };
      pieces.push_back({found.region, find});
    }
    store.add(names, tiling.shape, tiling.type, std::move(pieces));
  }
  return store;
}

}  // namespace weft::detail
