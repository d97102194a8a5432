#include "weft/cli/run/outputs.h"

#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "weft/cli/options/data_names.h"
#include "weft/cli/run/run_file.h"
#include "weft/runtime/bytes.h"

namespace weft::cli {

using namespace detail;

namespace {

/// The entry of `folder` that `path` is or lies in; empty if there is none. Both are resolved.
std::string entry_leading_to(const std::string& path, const std::string& folder) {
  const std::string start = folder.ends_with('/') ? folder : folder + "/";
  if (!path.starts_with(start)) return {};
  return path.substr(start.size(), path.find('/', start.size()) - start.size());
}

}  // namespace

std::vector<NamedPath> data_inputs(const std::vector<std::string>& data, const std::vector<std::string>& validation) {
  std::vector<NamedPath> inputs;
  for (const auto& [option, sets] :
       {std::pair{"--data", training_sets(data)}, {"--validation", validation_sets(validation)}}) {
    for (const FileSet& set : sets) {
      for (const std::string& path : set.files) inputs.push_back({option, path});
      for (const std::string& pattern : set.patterns) inputs.push_back({option, pattern});
    }
  }
  return inputs;
}

const NamedPath* data_folder_around(const std::string& path, const std::vector<NamedPath>& inputs) {
  const std::string resolved = resolved_path(path);
  for (const NamedPath& input : inputs) {
    if ((input.option != "--data" && input.option != "--validation") || is_file(input.path)) continue;
    if (!is_folder(input.path)) {
      const std::filesystem::path pattern = std::filesystem::path(input.path).lexically_normal(),
                                  name = std::filesystem::absolute(path).lexically_normal();
      if (fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME | FNM_PERIOD | FNM_LEADING_DIR) == 0) return &input;
      continue;
    }
    const std::string entry = entry_leading_to(resolved, resolved_path(input.path));
    // What is hidden is not read as data.
    if (!entry.empty() && !entry.starts_with('.')) return &input;
  }
  return nullptr;
}

bool Outputs::Admitted::collides_with(const Admitted& other) const {
  const std::string entry = entry_leading_to(other.resolved, resolved);
  if (kind == Claim::Kind::file) return !entry.empty() || other.resolved == resolved;
  return names != nullptr && !entry.empty() && names(entry);
}

void Outputs::admit(const NamedPath& output, Claim::Kind kind, OwnNames names) {
  const auto& [option, path] = output;
  if (const NamedPath* data = data_folder_around(path, inputs_)) {
    fail("{} {} lies in the {} {}, so it would be read as data; choose a place outside that.", option, path,
         data->option, data->path);
  }
  for (const NamedPath& input : inputs_) {
    std::error_code absent;
    check(!std::filesystem::equivalent(path, input.path, absent), "{} would overwrite the {}, {}; choose another name.",
          option, input.option, input.path);
  }
  check_not_in_checkpoint(option, path);
  check(kind == Claim::Kind::folder || !(is_folder(path) || path.ends_with('/')),
        "{} takes a file, and {} is a folder.", option, path);
  Admitted added{option, resolved_path(path), kind, names};
  for (const Admitted& other : admitted_) {
    check(!other.collides_with(added) && !added.collides_with(other),
          "{} and {} would both write {}; give each a name of its own.", other.option, option,
          std::max(other.resolved, added.resolved));
  }
  admitted_.push_back(std::move(added));
}

void Outputs::claim(const NamedPath& output, Claim::Kind kind, OwnNames names) {
  if (kind == Claim::Kind::file && is_stream(output.path)) return;
  const bool is_held = std::ranges::count(admitted_, resolved_path(output.path), &Admitted::resolved) > 0;
  admit(output, kind, names);
  if (!is_held) claims_.emplace_front(output.path, kind);
}

void Outputs::reserve(const NamedPath& folder, int64_t bytes) {
  struct stat status{};
  std::error_code unknown;
  const std::filesystem::space_info disk = std::filesystem::space(folder.path, unknown);
  // Some network file systems report no size at all.
  if (unknown || disk.capacity == 0 || stat(folder.path.c_str(), &status) != 0) return;
  const int64_t others = reserved_[status.st_dev];
  check(std::cmp_less_equal(others + bytes, disk.available),
        "{} {} needs {}{}, and its disk has {} free. Make room, or choose another disk.", folder.option, folder.path,
        format_bytes(bytes), others > 0 ? " beside " + format_bytes(others) + " for the checkpoints" : "",
        format_bytes(disk.available));
  reserved_[status.st_dev] += bytes;
}

bool is_stream(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  std::error_code absent;
  // These lead to whatever the shell has opened, which may be an ordinary file.
  return folder == "/dev" || folder == "/dev/fd" || folder == "/proc/self/fd" ||
         std::filesystem::is_other(path, absent);
}

void check_holds_own_kind(const NamedPath& file, std::string_view start) {
  if (is_stream(file.path) || !is_file(file.path)) return;
  check(start.starts_with(MappedFile(file.path).head(std::ssize(start))),
        "{} would overwrite {}, which holds something else; name another file.", file.option, file.path);
  if (access(file.path.c_str(), W_OK) != 0) fail_on_file("write", file.path);
}

std::string keep_a_copy(const std::string& path) {
  for (int number = 1;; ++number) {
    std::filesystem::path name = path;
    name.replace_extension(fmt::format(".{}{}", number, name.extension().string()));
    std::error_code absent;
    if (std::filesystem::exists(std::filesystem::symlink_status(name, absent))) continue;
    const MappedFile file(path);
    write_file(name, file.window(0, file.size()).text());
    return fmt::format("The earlier {} is kept as {}.", path, name.string());
  }
}

}  // namespace weft::cli
