#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "tests/support/scratch.h"
#include "weft/train/io/json.h"

namespace weft::testing {

struct Outcome {
  int status = 0;  ///< 128 + the signal, if one ended the program.
  std::string out;
  std::string err;
};

/// The weft program, which lies beside the test.
std::string program_path();

/// The weft program, running. `arguments` are read by a shell, after the commands in `prelude`.
class Command {
 public:
  explicit Command(const std::string& arguments, const std::string& prelude = "");
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  ~Command();

  void signal(int number) const;
  Outcome wait();

 private:
  Scratch output_;
  pid_t process_ = 0;
};

::testing::AssertionResult succeeds(const std::string& arguments);
/// It exits with a status from 1 to 125, and says once, on standard error, something with all the `phrases`. Warnings
/// may come first.
::testing::AssertionResult is_refusal(const Outcome& outcome, std::initializer_list<std::string_view> phrases);
inline ::testing::AssertionResult refuses(const std::string& arguments,
                                          std::initializer_list<std::string_view> phrases) {
  return is_refusal(Command(arguments).wait(), phrases);
}

/// The values of `key` in those lines of a metrics file that have one.
std::vector<double> metric(const std::string& path, const std::string& key);

/// Arguments that train a model of tests/fixtures, on the CPU unless later ones say otherwise.
std::string train_fixture(const std::string& model = "llama");

}  // namespace weft::testing
