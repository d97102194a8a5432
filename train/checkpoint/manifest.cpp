#include <charconv>
#include <nlohmann/json.hpp>

#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

namespace {

constexpr std::string_view kFormatName = "weft-checkpoint";
constexpr const char *kKeepAttribute = "weft.keep", *kStandingAttribute = "weft.standing";

/// Of the values rather than the text, so that reformatting the file does no harm.
std::string checksum_of(const Manifest& manifest) {
  Checksum checksum;
  const auto add = [&](const std::string& value) { checksum.add({value.c_str(), value.size() + 1}); };
  add(std::to_string(manifest.step));
  for (const auto& [key, value] : manifest.attributes) {
    add(key);
    add(value);
  }
  for (const auto* files : {&manifest.shards, &manifest.attachments}) {
    for (const Manifest::File& file : *files) {
      add(file.name);
      add(std::to_string(file.bytes));
      add(file.checksum);
    }
  }
  return checksum.hex();
}

std::vector<Manifest::File> parse_files(const JsonField& list) {
  std::vector<Manifest::File> files;
  for (const JsonField& file : list.elements()) {
    if (!is_inner_path(file["name"].string())) file["name"].refuse("a checkpoint's files lie in its own folder");
    files.push_back({file["name"].string(), file["bytes"].integer(0, INT64_MAX), file["xxh3"].string()});
  }
  return files;
}

nlohmann::json files_to_json(const std::vector<Manifest::File>& files) {
  nlohmann::json list = nlohmann::json::array();
  for (const Manifest::File& file : files) {
    list.push_back({{"name", file.name}, {"bytes", file.bytes}, {"xxh3", file.checksum}});
  }
  return list;
}

}  // namespace

int64_t Manifest::keep() const {
  int64_t count = 0;
  if (const auto found = attributes.find(kKeepAttribute); found != attributes.end()) {
    std::from_chars(found->second.data(), found->second.data() + found->second.size(), count);
  }
  return count;
}

Standing Manifest::standing() const {
  const auto found = attributes.find(kStandingAttribute);
  if (found == attributes.end()) return Standing::good;
  return found->second == "doubtful" ? Standing::doubtful : Standing::blown_up;
}

void Manifest::set_policy(int64_t keep, Standing standing) {
  attributes[kKeepAttribute] = std::to_string(keep);
  attributes.erase(kStandingAttribute);
  if (standing != Standing::good)
    attributes[kStandingAttribute] = standing == Standing::doubtful ? "doubtful" : "blown up";
}

bool is_checkpoint(const std::string& folder) {
  const std::string path = folder + "/" + Manifest::kFileName;
  return is_file(path) && MappedFile(path).head(INT32_MAX).find(kFormatName) != std::string::npos;
}

Manifest Manifest::parse(std::string_view text, const std::string& source) {
  const JsonField root = JsonField::parse(text, source);
  if (root["format"].string() != kFormatName) root["format"].refuse(fmt::format("weft writes \"{}\"", kFormatName));
  const int64_t version = root["version"].integer(1, INT32_MAX);
  if (version > kVersion) {
    throw NewerCheckpointError(
        fmt::format("{} is of version {}, and this weft reads up to {}; use a newer weft.", source, version, kVersion));
  }
  Manifest manifest{
      root["step"].integer(0, INT64_MAX), {}, parse_files(root["shards"]), parse_files(root["attachments"])};
  for (const auto& [key, value] : root["attributes"].members()) manifest.attributes[key] = value.string();
  check(root["xxh3"].string() == checksum_of(manifest), "{} doesn't match its own checksum.", source);
  return manifest;
}

std::string Manifest::to_json() const {
  const bool is_whole = !attributes.contains(kBaseAttribute) && !attributes.contains(kAdapterAttribute);
  const nlohmann::json root = {
      {"format", kFormatName},     {"version", is_whole ? 1 : kVersion}, {"step", step},
      {"attributes", attributes},  {"shards", files_to_json(shards)},    {"attachments", files_to_json(attachments)},
      {"xxh3", checksum_of(*this)}};
  try {
    return root.dump(2) + "\n";
  } catch (const nlohmann::json::type_error& error) {
    fail("a checkpoint's attributes and file names must be UTF-8: {}.", error.what());
  }
}

}  // namespace weft
