#include "weft/cli/run/run_file.h"

#include <fnmatch.h>

#include <filesystem>
#include <sstream>
#include <utility>

namespace weft::cli {

using namespace detail;

namespace {

constexpr const char *kVersionKey = "weft.version", *kIdKey = "weft.id", *kFolderKey = "weft.folder";

std::string take_word(OptionValues& values, const char* key, const std::string& path) {
  const auto entry = values.extract(key);
  check(entry && entry.mapped().size() == 1,
        "{} has no {}, so weft didn't write it; move it away, or choose another --out.", path, key);
  return entry.mapped()[0];
}

std::string why_unreadable(const std::string& folder) {
  try {
    const Checkpoint checkpoint(folder);
    checkpoint.attachments();
    checkpoint.tensors();
    return {};
  } catch (const NewerCheckpointError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

/// Also looks for shards that are missing or cut short.
std::string why_incomplete(const std::string& folder) {
  if (std::string reason = why_unreadable(folder); !reason.empty()) return reason;
  const Checkpoint checkpoint(folder);
  for (const Manifest::File& shard : checkpoint.manifest().shards) {
    std::error_code absent;
    if (std::cmp_not_equal(std::filesystem::file_size(folder + "/" + shard.name, absent), shard.bytes))
      return fmt::format("{}/{} doesn't have the {} bytes that it was saved with.", folder, shard.name, shard.bytes);
  }
  return {};
}

}  // namespace

std::optional<RunFile> RunFile::read(const std::string& folder) {
  const std::string path = path_in(folder);
  if (folder.empty() || !is_file(path)) return std::nullopt;
  RunFile file{.options = read_options(path)};
  const std::string version = take_word(file.options, kVersionKey, path);
  check(version == std::to_string(kVersion), "{} is of version {}, and this weft reads up to {}; use a newer weft.",
        path, version, kVersion);
  file.id = take_word(file.options, kIdKey, path);

  const std::string was = take_word(file.options, kFolderKey, path), is = resolved_path(folder);
  if (was == is) return file;
  for (auto& [name, words] : file.options) {
    for (std::string& word : words) {
      if (word == was || word.starts_with(was + "/")) word.replace(0, was.size(), is);
    }
  }
  // A copy goes its own way, and mustn't replace what the original has exported.
  if (is_file(path_in(was))) file.id.clear();
  return file;
}

void RunFile::write(const std::string& folder) const {
  const OptionValues about{
      {kVersionKey, {std::to_string(kVersion)}}, {kIdKey, {id}}, {kFolderKey, {resolved_path(folder)}}};
  write_file(path_in(folder), fmt::format("# The options of this run, which `weft train --out` resumes with.\n{}\n{}",
                                          to_toml(options), to_toml(about)));
  sync_folder(folder);
}

std::string inheritable_options(OptionValues options) {
  for (const char* name : {"metrics", "tensorboard", "export", "merge", "resume-from", "skip-batches"})
    options.erase(name);
  return to_toml(options);
}

OptionValues options_of(const Checkpoint& checkpoint) {
  if (checkpoint.has_attribute("options")) return parse_options(checkpoint.attribute("options"), checkpoint.folder());
  OptionValues options;
  for (const char* name : {"batch", "seq", "seed", "weight-decay", "clip", "dtype", "mesh"}) {
    if (checkpoint.has_attribute(name)) options[name] = {checkpoint.attribute(name)};
  }
  if (checkpoint.attribute("order") != "shuffled") options["no-shuffle"] = {"true"};
  // It reads "0.05 after 2 steps of warm-up, cosine to step 6".
  std::istringstream schedule(checkpoint.attribute("schedule"));
  std::string peak, warmup, kind, other;
  if (schedule >> peak >> other >> warmup >> other >> other >> other >> kind) {
    options.insert({{"lr", {peak}}, {"warmup", {warmup}}, {"schedule", {kind}}});
  }
  return options;
}

std::optional<Checkpoint> peek_at_newest(const std::string& folder) {
  return is_folder(folder) ? newest_checkpoint(folder, {}, why_unreadable) : std::nullopt;
}

Checkpoint peek_at(const std::string& path) {
  if (is_checkpoint(path)) return Checkpoint(path);
  const std::optional<Checkpoint> newest = is_folder(path) ? newest_checkpoint(path, {}, why_incomplete) : std::nullopt;
  check(newest.has_value(), "{} is no checkpoint; give one of the step-* folders in a run's folder.", path);
  return *newest;
}

bool names_checkpoint(const std::string& name) {
  return fnmatch("?(blown-up-)step-[0-9][0-9][0-9][0-9][0-9][0-9][0-9]+([0-9])?(.*)", name.c_str(), FNM_EXTMATCH) == 0;
}

void check_not_in_checkpoint(std::string_view option, const std::string& path) {
  if (path.empty()) return;
  for (std::filesystem::path folder = resolved_path(path); folder.has_filename(); folder = folder.parent_path()) {
    // A checkpoint that has been pruned, or is yet to be saved, is still not a place to write to.
    const std::string run = folder.parent_path();
    const bool is_named_so = names_checkpoint(folder.filename()) && is_folder(run) &&
                             (is_file(RunFile::path_in(run)) || !checkpoint_steps(run).empty());
    if (!is_named_so && !is_checkpoint(folder)) continue;
    check(option != "--out",
          "--out must be a run's folder, and {0} is a checkpoint. To go on from it, give --resume-from {0} and a new "
          "--out; to go on from the newest, give --out {1}.",
          folder.string(), folder.parent_path().string());
    fail("{} is a checkpoint{}, which {} would damage; choose another place.", folder.string(),
         is_checkpoint(folder) ? "" : "'s name", option);
  }
}

}  // namespace weft::cli
