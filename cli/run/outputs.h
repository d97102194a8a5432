#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "weft/train/io/claim.h"

namespace weft::cli {

using namespace detail;

/// A path, and the option that named it.
struct NamedPath {
  std::string option;
  std::string path;
};

/// The guard for all that a command writes. Each output is claimed before the work starts, and held until it ends.
class Outputs {
 public:
  explicit Outputs(std::vector<NamedPath> inputs) : inputs_(std::move(inputs)) {}

  /// Throws if the output is one of the inputs, lies in a checkpoint, is a file that another option writes, or is held
  /// by another job. Several options may share a folder. A pipe or a device needs no claim.
  void claim(const NamedPath& output, Claim::Kind kind);
  /// The same checks for an output that something else locks.
  void admit(const NamedPath& output, Claim::Kind kind);
  /// Throws unless the disk of this existing folder has room for `bytes`, beside those reserved on it so far.
  void reserve(const NamedPath& folder, int64_t bytes);

 private:
  struct Admitted {
    std::string option;
    Claim::Kind kind;
  };

  std::vector<NamedPath> inputs_;
  std::map<std::string, Admitted> admitted_;  ///< By resolved path.
  std::map<uint64_t, int64_t> reserved_;      ///< Bytes, by device.
  std::list<Claim> claims_;                   ///< The newest comes first, and so is released first.
};

/// Whether `path` is a pipe, a terminal or the like, which has no contents to lose.
bool is_stream(const std::string& path);

/// Throws unless the file is missing, empty, a stream or starts with `start`, and can be written to.
void check_holds_own_kind(const NamedPath& file, std::string_view start);

/// Copies a file that is about to be replaced to a spare name, such as "log.1.jsonl" for "log.jsonl". Returns a
/// sentence that says so.
std::string keep_a_copy(const std::string& path);

}  // namespace weft::cli
