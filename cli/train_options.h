#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/launch/launch.h"
#include "weft/nn/recompute.h"
#include "weft/pipeline/stages.h"
#include "weft/tp/overlap.h"
#include "weft/train/schedule.h"

namespace weft::cli {

/// The options of `weft train`, as typed. Where one is optional, its default depends on the others.
struct TrainOptions {
  std::string model;
  std::vector<std::string> data;
  std::optional<int> token_bits;
  int64_t batch = 8;
  int64_t seq = 256;
  std::optional<int64_t> steps;
  uint64_t seed = 0;
  bool no_shuffle = false;

  std::string mesh;
  std::optional<DeviceKind> device;
  std::optional<DType> dtype;
  KernelOptions kernels;
  int64_t micro_batch = 0;
  Recompute recompute = Recompute::none;
  bool no_reshard = false;
  bool reduce_once = false;
  AsyncTp async_tp = AsyncTp::automatic;
  PipelineSchedule pipeline = PipelineSchedule::one_forward_one_backward;
  std::vector<std::string> cuts;
  double timeout = 600;

  std::optional<double> lr;
  LearningRateSchedule::Kind schedule = LearningRateSchedule::Kind::cosine;
  int64_t warmup = 20;
  std::optional<int64_t> decay_steps;
  double weight_decay = 0.1;
  double clip = 1;

  std::vector<std::string> validation;
  int64_t validate_every = 0;
  std::string metrics;
  std::string trace;
  bool profile = false;
  int64_t trace_steps = 3;
  std::string out;
  int64_t save_every = 0;
  int keep = 2;
  std::string export_folder;
};

}  // namespace weft::cli
