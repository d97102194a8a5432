#include "weft/train/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

namespace {

std::string piece_key(const std::string& name) { return "piece:" + name; }

}  // namespace

StringMap::value_type detail::describe_piece(const std::string& name, const Shape& shape, const Region& region) {
  Shape origin;
  for (const Range& range : region) origin.push_back(range.begin);
  return {piece_key(name), fmt::format(R"({{"shape": {}, "origin": {}}})", to_string(shape), to_string(origin))};
}

Checkpoint::Checkpoint(std::string folder) : folder_(std::move(folder)) {
  const std::string path = folder_ + "/" + Manifest::kFileName;
  manifest_ = Manifest::parse(read_file(path, 64 << 20), path);
}

const std::string& Checkpoint::attribute(const std::string& key) const {
  const auto found = manifest_.attributes.find(key);
  check(found != manifest_.attributes.end(), "{} doesn't record \"{}\"; another program saved it.", folder_, key);
  return found->second;
}

StringMap Checkpoint::attachments() const {
  StringMap contents;
  for (const Manifest::File& file : manifest_.attachments) {
    contents[file.name] = read_file(folder_ + "/" + file.name, file.bytes);
    check(Checksum().add(contents[file.name]).hex() == file.checksum, "{}/{} doesn't match its checksum.", folder_,
          file.name);
  }
  return contents;
}

TensorStore Checkpoint::tensors() const {
  TensorStore store(folder_);
  for (const Manifest::File& record : manifest_.shards) {
    const SafetensorsFile shard(folder_ + "/" + record.name);
    for (const auto& [name, entry] : shard.entries) {
      const auto description = shard.metadata.find(piece_key(name));
      check(description != shard.metadata.end(), "{} doesn't say where its \"{}\" belongs.", shard.file.path(), name);
      const JsonField piece = JsonField::parse(description->second, shard.file.path());
      store.add_piece(shard, name, parse_shape(piece["shape"]), parse_shape(piece["origin"]));
    }
  }
  return store;
}

void Checkpoint::verify(int part, int parts) const {
  int index = 0;
  for (const auto* records : {&manifest_.shards, &manifest_.attachments}) {
    for (const Manifest::File& record : *records) {
      if (index++ % parts != part) continue;
      const MappedFile file(folder_ + "/" + record.name);
      check(file.size() == record.bytes, "{} has {} bytes, and was saved with {}.", file.path(), file.size(),
            record.bytes);
      check(Checksum().add(file).hex() == record.checksum, "{} doesn't match its checksum.", file.path());
    }
  }
}

std::string checkpoint_name(int64_t step) { return fmt::format("step-{:08}", step); }

std::vector<int64_t> checkpoint_steps(const std::string& folder) {
  std::vector<int64_t> steps;
  for (const std::string& name : list_folder(folder)) {
    int64_t step = 0;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (name == checkpoint_name(step)) steps.push_back(step);
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

std::string detail::find_damage(const std::string& folder, int part, int parts) {
  try {
    Checkpoint(folder).verify(part, parts);
    return {};
  } catch (const NewerCheckpointError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<Checkpoint> detail::newest_checkpoint(const std::string& folder, const DamageReport& report,
                                                    const std::function<std::string(const std::string&)>& inspect) {
  std::vector<std::pair<std::string, std::string>> damaged;
  for (const int64_t step : checkpoint_steps(folder)) {
    const std::string path = folder + "/" + checkpoint_name(step);
    if (std::string reason = inspect(path); !reason.empty()) {
      damaged.emplace_back(path, std::move(reason));
      continue;
    }
    for (const auto& [skipped, reason] : damaged) {
      if (report) report(skipped, reason);
    }
    return Checkpoint(path);
  }
  if (damaged.empty()) return std::nullopt;
  fail("every checkpoint in {} is damaged; restore one from a copy, or use another folder. The newest: {}", folder,
       damaged.front().second);
}

Checkpoint open_checkpoint(const std::string& path, const DamageReport& report) {
  if (is_file(path + "/" + Manifest::kFileName)) {
    Checkpoint checkpoint(path);
    checkpoint.verify();
    return checkpoint;
  }
  std::optional<Checkpoint> newest =
      newest_checkpoint(path, report, [](const std::string& folder) { return find_damage(folder); });
  check(newest.has_value(), "{} holds no checkpoint; give a run's folder, or one of the step-* folders in it.", path);
  return *newest;
}

}  // namespace weft
