#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weft/runtime/error.h"
#include "weft/train/io/tensor_store.h"

namespace weft {

/// A checkpoint that a later release wrote. It isn't damaged, so it is never passed over.
class NewerCheckpointError : public Error {
 public:
  using Error::Error;
};

/// What the program that saved a checkpoint made of its weights.
enum class Standing {
  good,
  doubtful,  ///< They are worse than they have been, so the checkpoint never displaces a good one.
  blown_up,  ///< They are useless. The checkpoint is named blown-up-step-N, and no run resumes from it by itself.
};

/// What a checkpoint's manifest.json says. docs/checkpoints.md describes the format.
struct Manifest {
  static constexpr int kVersion = 2;
  /// A checkpoint with either attribute is not a whole model as it stands, and only then is it of version 2.
  static constexpr const char* kBaseAttribute = "weft.base";
  static constexpr const char* kAdapterAttribute = "weft.adapter";
  static constexpr const char* kFileName = "manifest.json";

  struct File {
    std::string name;
    int64_t bytes = 0;
    std::string checksum;
  };

  int64_t step = 0;
  StringMap attributes;
  std::vector<File> shards;       ///< Safetensors files.
  std::vector<File> attachments;  ///< Any others.

  /// How many newer checkpoints it takes to displace this one; 0 if it is never pruned. It is kept in the attributes.
  int64_t keep() const;
  Standing standing() const;
  void set_policy(int64_t keep, Standing standing);

  static Manifest parse(std::string_view text, const std::string& source);
  std::string to_json() const;
};

/// Told which checkpoint was passed over, and why.
using DamageReport = std::function<void(const std::string& folder, const std::string& reason)>;

/// One saved step, for reading.
class Checkpoint {
 public:
  /// Reads only the manifest.
  explicit Checkpoint(std::string folder);

  const std::string& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  int64_t step() const { return manifest_.step; }
  bool has_attribute(const std::string& key) const { return manifest_.attributes.contains(key); }
  /// Throws if the checkpoint was saved without it.
  const std::string& attribute(const std::string& key) const;
  /// The attached files' contents, by name. Throws unless they match their checksums.
  StringMap attachments() const;
  /// Opens a shard file only when a piece of it is read.
  TensorStore tensors() const;

  /// Throws unless the files have their recorded sizes and checksums. `parts` callers may share the work.
  void verify(int part = 0, int parts = 1) const;

 private:
  friend Checkpoint open_checkpoint(const std::string& path, const DamageReport& report);

  std::string folder_;
  Manifest manifest_;
  bool opens_all_shards_ = false;
};

/// "step-00000120"
std::string checkpoint_name(int64_t step);
/// Whether `folder` is that of one checkpoint, whole or not.
bool is_checkpoint(const std::string& folder);
/// The steps that have a checkpoint in `folder`, newest first.
std::vector<int64_t> checkpoint_steps(const std::string& folder);

namespace detail {

/// Why this part of a checkpoint doesn't verify; empty if it does.
std::string find_damage(const std::string& folder, int part = 0, int parts = 1);

/// The newest of the checkpoints in `folder` in which `inspect` finds no damage. Nothing if there are none at all, and
/// an error if all are damaged.
std::optional<Checkpoint> newest_checkpoint(const std::string& folder, const DamageReport& report,
                                            const std::function<std::string(const std::string&)>& inspect);

}  // namespace detail

/// The verified checkpoint at `path`, or the newest whole one in it. Its `tensors` open all the shards at once, and so
/// stay readable if a running job then prunes it.
Checkpoint open_checkpoint(const std::string& path, const DamageReport& report = {});

}  // namespace weft
