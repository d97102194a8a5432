#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "weft/cli/options/toml_options.h"
#include "weft/cli/rope_change.h"
#include "weft/launch/launch.h"
#include "weft/nn/recompute.h"
#include "weft/pipeline/split.h"
#include "weft/train/data/packing.h"
#include "weft/train/schedule.h"
#include "weft/train/trainer.h"

namespace CLI {
class App;
}

namespace weft::cli {

/// How often to save: by the count of steps or by the clock. With both at zero, a run saves only at its end.
struct SaveInterval {
  int64_t steps = 0;
  double seconds = 0;
};
/// As --save-every takes it: "500", "90s", "15m".
std::string to_string(const SaveInterval& interval);

/// As --schedule takes it.
std::string name_of(LearningRateSchedule::Kind kind);

enum class OptimizerKind { adamw, muon };
/// As --optimizer takes it.
inline const char* name_of(OptimizerKind kind) { return kind == OptimizerKind::muon ? "muon" : "adamw"; }

inline bool is_multiple(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

/// The options of `weft train`, as typed. Where one is optional, its default depends on the others.
struct TrainOptions {
  /// Otherwise the run only scores or exports.
  bool trains() const { return steps != 0; }

  std::vector<std::string> config;
  std::vector<std::string> unset;

  std::string model;
  std::vector<std::string> data;
  std::string tokenizer;
  std::string field = "text";
  std::optional<int> token_bits;
  std::string chat_template;
  std::string train_on;  ///< "replies" or "all", if given.
  TooLong too_long = TooLong::refuse;
  bool mask_documents = false;
  int64_t batch = 8;
  int64_t seq = 256;
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  uint64_t seed = 0;
  bool no_shuffle = false;

  RopeChange rope;

  std::optional<int64_t> lora;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::string adapter;
  bool merge = false;
  std::vector<std::string> freeze;

  MeshShape mesh{{"dp"}};
  std::optional<DeviceKind> device;
  std::optional<DType> dtype;
  GemmDType gemm_dtype = GemmDType::none;
  KernelOptions kernels;
  int64_t micro_batch = 0;
  Recompute recompute = Recompute::none;
  bool no_reshard = false;
  bool reduce_once = false;
  AsyncTp async_tp = AsyncTp::automatic;
  PipelineSchedule pipeline = PipelineSchedule::one_forward_one_backward;
  std::vector<std::string> cuts;
  double timeout = 600;

  OptimizerKind optimizer = OptimizerKind::adamw;
  std::optional<double> lr;
  LearningRateSchedule::Kind schedule = LearningRateSchedule::Kind::cosine;
  std::optional<int64_t> warmup;
  std::optional<int64_t> decay_steps;
  std::optional<int64_t> cooldown;
  std::optional<double> min_lr;
  std::vector<double> betas{0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip = 1;
  std::optional<float> router_aux;

  std::vector<std::string> validation;
  int64_t validate_every = 0;
  std::string metrics;
  std::string tensorboard;
  std::string trace;
  bool profile = false;
  int64_t trace_steps = 3;
  std::string export_folder;
  bool overwrite = false;

  std::string out;
  bool no_save = false;
  SaveInterval save_every{.seconds = 15 * 60};
  int keep = 2;
  int64_t keep_every = 0;
  std::string resume_from;
  int64_t skip_batches = 0;

  // The rest is not typed, but found by `complete_options`.
  OptionValues values;           ///< The options that are set, as the run's folder keeps them.
  std::string parent;            ///< The checkpoint that --resume-from means, unless --out already has one to resume.
  std::string model_checkpoint;  ///< A checkpoint of this run that stands in for --model.
  std::string start;  ///< The checkpoint that the run goes on from, as far as can be told before it is verified.
  std::set<std::string> inherited;  ///< The options whose values are those of the saved run.
};

/// For every command that takes the options of `train`. `options` must outlive the parsing.
void add_train_options(CLI::App& command, TrainOptions& options);

}  // namespace weft::cli
