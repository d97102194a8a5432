#pragma once

#include <functional>
#include <string>
#include <vector>

/// Running weft-tokenize, and keeping what it makes in the user's cache.
namespace weft::cli {

/// Returns the folder that `make` has filled, now or in an earlier run. `name` says which result is meant, and `state`
/// describes all that it depends on, so a result made in another state is replaced. Of the processes that ask at the
/// same time, one makes it and the others wait.
std::string cached_folder(const std::string& name, const std::function<std::string()>& state,
                          const std::function<void(const std::string& folder)>& make);

/// A text that changes whenever one of these files does, or anything in these folders.
std::string state_of_files(const std::vector<std::string>& paths);

struct ScriptOutcome {
  int status = 0;
  std::string error;  ///< What it gave as the cause of a failure.
};

/// Runs the weft-tokenize beside this program, with the python3 on the PATH.
ScriptOutcome run_weft_tokenize(std::vector<std::string> arguments);

}  // namespace weft::cli
