#include "weft/cli/options/data_names.h"

#include <glob.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <optional>

#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::cli {

using namespace detail;

namespace {

bool names_something(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// The files that match, in order. With no match it is the pattern itself, for whoever opens it to complain about.
std::vector<std::string> matching_files(const std::string& pattern) {
  if (names_something(pattern)) return {pattern};
  glob_t found{};
  const ScopeExit release([&] { globfree(&found); });
  if (glob(pattern.c_str(), 0, nullptr, &found) != 0) return {pattern};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

std::string absolute_pattern(const std::string& pattern) {
  if (pattern.starts_with('/') || matching_files(pattern) == std::vector{pattern})
    return std::filesystem::absolute(pattern);
  std::string folder;
  for (const char c : std::filesystem::current_path().string()) {
    if (std::strchr("*?[\\", c) != nullptr) folder += '\\';
    folder += c;
  }
  return folder + "/" + pattern;
}

void add_matches(const std::string& pattern, FileSet& set) {
  const std::vector<std::string> files = matching_files(pattern);
  std::ranges::copy(files, std::back_inserter(set.files));
  if (files != std::vector{pattern}) set.patterns.push_back(absolute_pattern(pattern));
}

struct WeightedWord {
  std::string path;
  std::optional<double> weight;
};

WeightedWord split_weight(const std::string& word) {
  const size_t colon = word.rfind(':');
  if (colon == std::string::npos || colon == 0 || names_something(word)) return {word, {}};
  double weight = 0;
  const auto [end, error] = std::from_chars(word.data() + colon + 1, word.data() + word.size(), weight);
  if (error != std::errc{} || *end != '\0') return {word, {}};
  return {word.substr(0, colon), weight};
}

/// The length of the "name=" that the word starts with, or 0.
size_t name_length(const std::string& word) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.'; };
  const auto end = std::ranges::find_if_not(word, is_plain);
  const bool named = end != word.begin() && end < word.end() - 1 && *end == '=' && !names_something(word);
  return named ? end - word.begin() + 1 : 0;
}

}  // namespace

std::vector<FileSet> training_sets(const std::vector<std::string>& words) {
  std::vector<FileSet> sets;
  FileSet unweighted;
  for (const std::string& word : words) {
    const auto [path, weight] = split_weight(word);
    if (!weight) {
      add_matches(path, unweighted);
      continue;
    }
    check(*weight > 0 && std::isfinite(*weight), "the weight in --data {} must be a number above 0.", word);
    add_matches(path, sets.emplace_back(FileSet{.weight = *weight}));
  }
  if (unweighted.files.empty()) return sets;
  check(sets.empty(),
        "some of --data have a weight, and {} has none. Give each a weight; a pattern such as 'web/*.bin:0.7' gives "
        "several files one.",
        unweighted.files[0]);
  return {unweighted};
}

std::vector<FileSet> validation_sets(const std::vector<std::string>& words) {
  std::vector<FileSet> sets;
  for (const std::string& word : words) {
    const size_t length = name_length(word);
    const std::string name = word.substr(0, length > 0 ? length - 1 : 0);
    auto set = std::ranges::find(sets, name, &FileSet::name);
    if (set == sets.end()) set = sets.insert(set, FileSet{.name = name});
    add_matches(word.substr(length), *set);
  }
  return sets;
}

std::string absolute_training_word(const std::string& word) {
  const std::string path = split_weight(word).path;
  return absolute_pattern(path) + word.substr(path.size());
}

std::string absolute_validation_word(const std::string& word) {
  const size_t length = name_length(word);
  return word.substr(0, length) + absolute_pattern(word.substr(length));
}

}  // namespace weft::cli
