#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "weft/kernels/cuda/trial.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cuda {

/// Whose kernel runs a call. Our portable kernels take every call, on every GPU.
enum class Source { cublas, cudnn, hopper, portable, cublas_fp8 };

/// A matrix product or an attention, which more than one Source can run.
class Call {
 public:
  virtual ~Call() = default;

  /// Says all that a choice may depend on. Calls with the same description share one choice.
  virtual std::string describe() const = 0;
  /// The sources that are meant for this call, with the likely fastest first. If there are none, or none serves, the
  /// portable kernel runs. `checked` says whether they will be checked before they are used.
  virtual std::vector<Source> candidates(Queue queue, bool checked) const = 0;
  /// Why a candidate can't run this call after all, or an empty string if it can.
  virtual std::string refusal(Queue queue, Source source) const = 0;
  /// `stalled` is null outside a trial. See Trial::stalled.
  virtual void launch(Queue queue, Source source, int* stalled) const = 0;
  /// The same call on random inputs in the memory of `trial`, which is told what results to expect. Null if the call
  /// has no independent path to be checked against.
  virtual std::unique_ptr<Call> stage(Queue queue, Trial& trial) const = 0;
};

/// Such as "bf16[128, 64] stride 192", for Call::describe.
std::string describe(const View& view);

/// Chooses the Source of each call when it first meets its description, by checking and timing the candidates.
/// A source that fails one check is faulty, and is not used again for any call.
class Selector {
 public:
  Selector(Workspace& workspace, const KernelOptions& options);

  /// Launches `call`, unless this is a rehearsal.
  void run(Queue queue, const Call& call);

  bool rehearsing() const { return rehearsing_; }
  /// As in Kernels.
  std::string rehearse(const std::function<void()>& calls);
  bool adopt(std::span<const std::string> findings);

 private:
  class Log;

  std::vector<Source> rank_sources(Queue queue, const Call& call, const std::string& name);
  void add_faulty(Source source);

  Workspace& workspace_;
  KernelOptions options_;
  std::shared_ptr<Log> log_;
  /// By description, the sources that may run a call. The first is the one that does.
  std::map<std::string, std::vector<Source>> choices_;
  std::set<Source> faulty_;
  bool rehearsing_ = false;
};

}  // namespace weft::detail::cuda
