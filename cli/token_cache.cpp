#include "weft/cli/token_cache.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

#include "weft/cli/console.h"
#include "weft/runtime/error.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/claim.h"

namespace weft::cli {

using namespace detail;

namespace {

/// Raise it when weft-tokenize starts to give other results for the same files.
constexpr int kCacheVersion = 1;
/// So much data is told apart by its contents, and the rest by its times of change.
constexpr int64_t kMostHashedBytes = 64 << 20;
constexpr int kCannotExecute = 127;

std::string cache_root() {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (cache != nullptr && *cache != '\0') return fmt::format("{}/weft/tokens", cache);
  check(home != nullptr && *home != '\0', "there is nowhere to keep tokenised data; set XDG_CACHE_HOME to a folder.");
  return fmt::format("{}/.cache/weft/tokens", home);
}

/// The state that the folder was made in, and what it holds, so that a file removed from it is made again.
std::string receipt_for(const std::string& folder, const std::string& state) {
  std::set<std::string> lines;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator(folder, gone))
    lines.insert(
        fmt::format("{} {}\n", entry.path().filename().string(), entry.is_directory(gone) ? 0 : entry.file_size(gone)));
  std::string receipt = fmt::format("version {}\nstate {}\n", kCacheVersion, Checksum().add(state).hex());
  for (const std::string& line : lines) receipt += line;
  return receipt;
}

void add_state(const std::string& path, std::set<std::string>& folders_seen, int64_t& hashed, std::string& state) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_on_file("read", path);
  if (S_ISDIR(status.st_mode)) {
    if (!folders_seen.insert(resolved_path(path)).second) return;
    std::vector<std::string> names = list_folder(path);
    std::ranges::sort(names);
    for (const std::string& name : names) {
      if (name.starts_with('.')) continue;
      state += name + "/";
      add_state(fmt::format("{}/{}", path, name), folders_seen, hashed, state);
    }
  } else if (hashed + status.st_size <= kMostHashedBytes) {
    hashed += status.st_size;
    state += Checksum().add(MappedFile(path)).hex() + "\n";
  } else {
    // No program can set the second of these times back.
    state += fmt::format("{} {} {}.{} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                         status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
}

/// Its standard error goes to `errors`, and its progress to a terminal only. It ends if this process does.
pid_t start_script(std::vector<std::string>& words, int errors) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  const OpenFile nothing("/dev/null", O_RDWR);
  const bool is_watched = output_is_terminal();
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(errors, STDERR_FILENO);
  if (!is_watched) dup2(nothing.descriptor(), STDOUT_FILENO);
  execvp(argv[0], argv.data());
  _exit(kCannotExecute);
}

}  // namespace

std::string cached_folder(const std::string& name, const std::function<std::string()>& state,
                          const std::function<void(const std::string&)>& make) {
  const std::string entry = resolved_path(cache_root()) + "/" + Checksum().add(name).hex();
  const std::string receipt = entry + "/receipt", wanted = state();
  std::string folder = entry + "/files";
  const auto is_made = [&] {
    if (!has_appeared(receipt)) return false;
    std::string text;
    std::getline(std::ifstream(receipt), text, '\0');
    return text == receipt_for(folder, wanted);
  };

  std::optional<Claim> claim;
  while (!is_made()) {
    if (claim) {
      remove_path(receipt);
      remove_path(folder);
      make_folder(folder);
      make(folder);
      check(state() == wanted, "the data changed while it was being tokenised; run again once it is complete.");
      write_file(receipt, receipt_for(folder, wanted));
      break;
    }
    try {
      claim.emplace(entry, Claim::Kind::folder);
    } catch (const Claim::InUse&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    } catch (const Error& error) {
      fail("{} Set XDG_CACHE_HOME to a folder where weft can keep tokenised data.", error.what());
    }
  }
  return folder;
}

std::string state_of_files(const std::vector<std::string>& paths) {
  std::string state;
  int64_t hashed = 0;
  for (const std::string& path : paths) {
    std::set<std::string> folders_seen;
    add_state(path, folders_seen, hashed, state);
  }
  return state;
}

ScriptOutcome run_weft_tokenize(std::vector<std::string> arguments) {
  const auto script = std::filesystem::read_symlink("/proc/self/exe").replace_filename("weft-tokenize");
  check(is_file(script), "{} is missing; copy it there from the build's bin folder.", script.string());
  arguments.insert(arguments.begin(), {"python3", script});

  std::array<int, 2> errors{};
  if (pipe2(errors.data(), O_CLOEXEC) != 0) fail_on_file("run", script);
  const pid_t child = start_script(arguments, errors[1]);
  close(errors[1]);
  std::string said;
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(errors[0], buffer.data(), buffer.size())) != 0;) {
    if (count > 0) said.append(buffer.data(), count);
    if (count < 0 && errno != EINTR) break;
  }
  close(errors[0]);
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0) fail_on_file("run", script);

  if (WIFSIGNALED(status)) return {1, fmt::format("weft-tokenize was ended by signal {}.", WTERMSIG(status))};
  if (WEXITSTATUS(status) == kCannotExecute && said.empty())
    return {kCannotExecute, "weft-tokenize needs python3, and there is none on the PATH."};
  // Warnings of Python's libraries may come before the script's own message.
  constexpr std::string_view kMark = "\nerror: ";
  if (const size_t at = ("\n" + said).find(kMark); at != std::string::npos) said.erase(0, at + kMark.size() - 1);
  return {WEXITSTATUS(status), said.erase(said.find_last_not_of('\n') + 1)};
}

}  // namespace weft::cli
