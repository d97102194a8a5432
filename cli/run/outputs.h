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

/// Whether a folder's owner writes an entry of this name, or would be misled by one.
using OwnNames = bool (*)(const std::string& name);

/// The files, folders and patterns that these words of --data and --validation name.
std::vector<NamedPath> data_inputs(const std::vector<std::string>& data, const std::vector<std::string>& validation);
/// The --data or --validation folder or pattern that takes in `path`, among the `inputs`; null if there is none.
const NamedPath* data_folder_around(const std::string& path, const std::vector<NamedPath>& inputs);

/// The guard for all that a command writes. Each output is claimed before the work starts, and held until it ends.
class Outputs {
 public:
  explicit Outputs(std::vector<NamedPath> inputs) : inputs_(std::move(inputs)) {}

  /// Throws if the output is one of the inputs, lies in a checkpoint or a folder of data, is in the way of what another
  /// option writes, or is held by another job. Several options may share a folder, and none may use the `names` of
  /// another in it. A pipe or a device needs no claim.
  void claim(const NamedPath& output, Claim::Kind kind, OwnNames names = nullptr);
  /// The same checks for an output that something else locks.
  void admit(const NamedPath& output, Claim::Kind kind, OwnNames names = nullptr);
  /// Throws unless the disk of this existing folder has room for `bytes`, beside those reserved on it so far.
  void reserve(const NamedPath& folder, int64_t bytes);

 private:
  struct Admitted {
    std::string option;
    std::string resolved;
    Claim::Kind kind;
    OwnNames names;

    /// Whether `other` is, or lies in, something that this output writes.
    bool collides_with(const Admitted& other) const;
  };

  std::vector<NamedPath> inputs_;
  std::vector<Admitted> admitted_;
  std::map<uint64_t, int64_t> reserved_;  ///< Bytes, by device.
  std::list<Claim> claims_;               ///< The newest comes first, and so is released first.
};

/// Whether `path` is a pipe, a terminal or the like, which has no contents to lose.
bool is_stream(const std::string& path);

/// Throws unless the file is missing, empty, a stream or starts with `start`, and can be written to.
void check_holds_own_kind(const NamedPath& file, std::string_view start);

/// Copies a file that is about to be replaced to a spare name, such as "log.1.jsonl" for "log.jsonl". Returns a
/// sentence that says so.
std::string keep_a_copy(const std::string& path);

}  // namespace weft::cli
