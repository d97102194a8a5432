#include "weft/train/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "weft/train/checkpoint/piece_index.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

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
  std::vector<std::string> paths;
  paths.reserve(manifest_.shards.size());
  for (const Manifest::File& record : manifest_.shards) paths.push_back(folder_ + "/" + record.name);

  PieceIndex index;
  const std::string path = folder_ + "/" + PieceIndex::kFileName;
  const std::string text = has_attribute(PieceIndex::kAttribute) && is_file(path) ? read_file(path, INT32_MAX) : "";
  if (!text.empty() && Checksum().add(text).hex() == attribute(PieceIndex::kAttribute)) {
    index.add_json(JsonField::parse(text, path));
  } else {
    // Earlier releases wrote no index. It only repeats the shards' headers, so a damaged one is no loss either.
    for (int64_t shard = 0; shard < std::ssize(paths); ++shard) index.add_shard(SafetensorsFile(paths[shard]), shard);
  }
  return index.open(folder_, paths, opens_all_shards_);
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
  std::optional<Checkpoint> found;
  if (is_file(path + "/" + Manifest::kFileName)) {
    found.emplace(path).verify();
  } else {
    found = newest_checkpoint(path, report, [](const std::string& folder) { return find_damage(folder); });
  }
  check(found.has_value(), "{} holds no checkpoint; give a run's folder, or one of the step-* folders in it.", path);
  found->opens_all_shards_ = true;
  return *found;
}

}  // namespace weft
