#include "tests/cli/command.h"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <utility>

namespace weft::testing {

using namespace detail;

std::string program_path() { return std::filesystem::read_symlink("/proc/self/exe").replace_filename("weft"); }

Command::Command(const std::string& arguments, const std::string& prelude) {
  const std::string script = fmt::format("exec >{} 2>{}\n{}\nexec '{}' {}", output_ / "out", output_ / "err", prelude,
                                         program_path(), arguments);
  const char* words[] = {"sh", "-c", script.c_str(), nullptr};
  errno = posix_spawnp(&process_, "sh", nullptr, nullptr, const_cast<char**>(words), environ);
  if (errno != 0) fail_on_file("run", "sh");
}

Command::~Command() {
  if (process_ == 0) return;
  signal(SIGKILL);
  waitpid(process_, nullptr, 0);
}

void Command::signal(int number) const {
  if (process_ != 0) kill(process_, number);
}

Outcome Command::wait() {
  int status = 0;
  waitpid(std::exchange(process_, 0), &status, 0);
  const auto text = [&](const char* name) { return is_file(output_ / name) ? contents_of(output_ / name) : ""; };
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), text("out"), text("err")};
}

::testing::AssertionResult succeeds(const std::string& arguments) {
  const Outcome outcome = Command(arguments).wait();
  if (outcome.status == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "weft " << arguments << " gave " << outcome.status << ": " << outcome.err;
}

::testing::AssertionResult is_refusal(const Outcome& outcome, std::initializer_list<std::string_view> phrases) {
  std::string_view cause = outcome.err;
  while (cause.starts_with("warning: ") && cause.find('\n') != std::string::npos)
    cause.remove_prefix(cause.find('\n') + 1);
  bool fits = outcome.status >= 1 && outcome.status <= 125 && cause.rfind("weft: ") == 0;
  for (const std::string_view phrase : phrases) fits = fits && outcome.err.find(phrase) != std::string::npos;
  return ::testing::AssertionResult(fits) << "status " << outcome.status << ": " << outcome.err;
}

std::vector<double> metric(const std::string& path, const std::string& key) {
  std::vector<double> values;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof();) {
    if (const JsonField field = JsonField::parse(line, path)[key]) values.push_back(field.number(0, INFINITY));
  }
  return values;
}

std::string train_fixture(const std::string& model) {
  return fmt::format(
      "train --model tests/fixtures/{} --data tests/fixtures/tokens.bin --batch 4 --seq 16 --lr 1e-3 --device cpu "
      "--threads 1 --timeout 120 ",
      model);
}

}  // namespace weft::testing
