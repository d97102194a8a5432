#pragma once

#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <sstream>

#include "tests/support/scratch.h"
#include "weft/launch/rendezvous.h"

namespace weft::detail::process {

using ::testing::HasSubstr;

struct Ending {
  int status = 0;
  std::string output;  ///< Both streams.

  friend std::ostream& operator<<(std::ostream& out, const Ending& ending) {
    return out << "status " << ending.status << " after:\n" << ending.output;
  }

  int count(std::string_view phrase) const {
    int found = 0;
    for (size_t at = 0; (at = output.find(phrase, at)) != output.npos; ++at) ++found;
    return found;
  }

  /// The worker's lines about its steps, without a launcher's tags.
  std::vector<std::string> losses() const {
    std::vector<std::string> found;
    std::istringstream lines(output);
    for (std::string line; getline(lines, line);) {
      if (const size_t at = line.find("loss "); at != line.npos) found.push_back(line.substr(at));
    }
    return found;
  }
};

/// A shell script that runs in the background, with `weft` and `worker` on its path.
class Shell {
 public:
  template <class... Args>
  explicit Shell(fmt::format_string<const Args&...> script, const Args&... args)
      : pipe_(popen(fmt::format("exec 2>&1; PATH='{}':$PATH; {}",
                                std::filesystem::read_symlink("/proc/self/exe").parent_path().string(),
                                fmt::format(script, args...))
                        .c_str(),
                    "re")) {}

  Ending finish() {
    Ending ending;
    for (int c = 0; (c = std::fgetc(pipe_.get())) != EOF;) ending.output += static_cast<char>(c);
    const int status = pclose(pipe_.release());
    ending.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return ending;
  }

 private:
  struct Close {
    void operator()(std::FILE* pipe) const { pclose(pipe); }
  };
  std::unique_ptr<std::FILE, Close> pipe_;
};

template <class... Args>
Ending run(fmt::format_string<const Args&...> script, const Args&... args) {
  return Shell(script, args...).finish();
}

inline int free_port() { return Address::of(Address::loopback().listen()).port(); }

class JobTest : public ::testing::Test {
 protected:
  /// To the last bit.
  static void expect_losses_of_threads(const Ending& ending) {
    EXPECT_EQ(ending.status, 0) << ending;
    const std::vector<std::string> expected = run("worker dp=2,tp=2 60 train").losses();
    EXPECT_EQ(expected.size(), 4);
    EXPECT_EQ(ending.losses(), expected);
  }

  /// Since a command touched `folder`/`name`.
  double seconds_since(const std::string& name) const {
    return Seconds(std::chrono::file_clock::now() - std::filesystem::last_write_time(folder + "/" + name)).count();
  }

  const testing::Scratch scratch;
  const std::string folder = scratch.path();
};

}  // namespace weft::detail::process
