#include "weft/cli/run/outputs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "weft/cli/run/run_file.h"
#include "weft/runtime/bytes.h"

namespace weft::cli {

using namespace detail;

void Outputs::admit(const NamedPath& output, Claim::Kind kind) {
  const auto& [option, path] = output;
  for (const NamedPath& input : inputs_) {
    std::error_code absent;
    check(!std::filesystem::equivalent(path, input.path, absent), "{} would overwrite the {}, {}; choose another name.",
          option, input.option, input.path);
  }
  check_not_in_checkpoint(option, path);
  check(kind == Claim::Kind::folder || !(is_folder(path) || path.ends_with('/')),
        "{} takes a file, and {} is a folder.", option, path);
  const auto [other, is_new] = admitted_.try_emplace(resolved_path(path), Admitted{option, kind});
  check(is_new || (kind == Claim::Kind::folder && other->second.kind == kind),
        "{} and {} would both write {}; give each a name of its own.", other->second.option, option, path);
}

void Outputs::claim(const NamedPath& output, Claim::Kind kind) {
  if (kind == Claim::Kind::file && is_stream(output.path)) return;
  const bool is_held = admitted_.contains(resolved_path(output.path));
  admit(output, kind);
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
