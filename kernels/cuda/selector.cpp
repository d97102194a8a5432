#include "weft/kernels/cuda/selector.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <mutex>
#include <optional>
#include <sstream>
#include <utility>

#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail::cuda {
namespace {

const char* source_name(Source source) {
  switch (source) {
    case Source::cublas: return "cuBLASLt";
    case Source::cublas_fp8: return "cuBLASLt in FP8";
    case Source::cudnn: return "cuDNN";
    case Source::hopper: return "our Hopper GEMM";
    case Source::portable: return "our portable kernel";
  }
  __builtin_unreachable();
}

/// What `source` gets wrong on a call that is staged in `trial`, or an empty string.
std::string fault_of(const Queue& queue, Trial& trial, const Call& staged, Source source) {
  trial.reset_outputs();
  try {
    staged.launch(queue, source, trial.stalled());
  } catch (const Error& error) {
    return error.what();
  }
  return trial.mismatch();
}

/// Moves the faster of two sources to the front. They take turns, so that a GPU that is warming up favours neither.
void order_by_time(const Queue& queue, Trial& trial, const Call& staged, std::vector<Source>& sources) {
  constexpr int kRounds = 3;
  constexpr float kClearWin = 0.97F;  // A closer result may be noise, so the order that was given stands.
  float least[] = {INFINITY, INFINITY};
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < 2; ++i) {
      least[i] = std::min(least[i], trial.milliseconds([&] { staged.launch(queue, sources[i], nullptr); }));
    }
  }
  if (least[1] < kClearWin * least[0]) std::swap(sources[0], sources[1]);
}

}  // namespace

/// Prints each line once. Ranks that are threads of one process share a Log.
class Selector::Log {
 public:
  static std::shared_ptr<Log> of_process() {
    static std::mutex mutex;
    static std::weak_ptr<Log> current;
    const std::scoped_lock lock(mutex);
    std::shared_ptr<Log> log = current.lock();
    if (!log) current = log = std::make_shared<Log>();
    return log;
  }

  void print(std::string line) {
    std::ranges::replace(line, '\n', ' ');
    const std::scoped_lock lock(mutex_);
    if (printed_.insert(line).second) std::fputs(fmt::format("weft: {}.\n", line).c_str(), stderr);
  }

 private:
  std::mutex mutex_;
  std::set<std::string> printed_;
};

std::string describe(const View& view) {
  std::string text = fmt::format("{}[{}, {}]", name_of(view.dtype), view.rows, view.cols);
  if (view.stride != view.cols) text += fmt::format(" stride {}", view.stride);
  const uintptr_t bits = reinterpret_cast<uintptr_t>(view.data) % Device::kAlignment;
  if (bits != 0) text += fmt::format(" aligned to {}", bits & -bits);
  return view.accumulate ? text + " accumulating" : text;
}

Selector::Selector(Workspace& workspace, const KernelOptions& options)
    : workspace_(workspace), options_(options), log_(Log::of_process()) {}

void Selector::run(Queue queue, const Call& call) {
  const std::string name = call.describe();
  std::vector<Source>& sources = choices_[name];
  if (sources.empty()) {
    check(!workspace_.capturing(), "{} is first met while it is being captured; run it once first.", name);
    sources = rank_sources(queue, call, name);
  }
  if (!rehearsing_) call.launch(queue, sources.front(), nullptr);
}

std::vector<Source> Selector::rank_sources(Queue queue, const Call& call, const std::string& name) {
  std::optional<Trial> trial;
  std::unique_ptr<Call> staged;
  try {
    if (options_.self_check) staged = call.stage(queue, trial.emplace(workspace_.device(), queue));
  } catch (const Trial::OutOfMemory&) {
    trial.reset();
    log_->print(fmt::format("too little memory is free for the self-check of {}, so it runs unchecked", name));
  }
  const auto fault = [&](Source source) { return staged ? fault_of(queue, *trial, *staged, source) : ""; };

  std::vector<Source> sources;
  for (const Source source : call.candidates(queue, staged != nullptr)) {
    // A second source is of use only if the two are to be timed.
    if (faulty_.contains(source) || (!sources.empty() && options_.deterministic)) continue;
    if (const std::string reason = call.refusal(queue, source); !reason.empty()) {
      log_->print(fmt::format("falling back from {} for {}: {}", source_name(source), name, reason));
    } else if (const std::string wrong = fault(source); !wrong.empty()) {
      log_->print(fmt::format("falling back from {} for every call, as it failed its self-check on {}: {}",
                              source_name(source), name, wrong));
      add_faulty(source);
    } else {
      sources.push_back(source);
    }
  }
  if (sources.size() > 1 && staged) order_by_time(queue, *trial, *staged, sources);
  if (!sources.empty()) return sources;

  const std::string wrong = fault(Source::portable);
  check(wrong.empty(),
        "{} failed its self-check on {}: {}. There is no other kernel to fall back on; try another GPU or driver, or "
        "run unchecked with --no-self-check.",
        source_name(Source::portable), name, wrong);
  return {Source::portable};
}

void Selector::add_faulty(Source source) {
  faulty_.insert(source);
  for (auto& [name, sources] : choices_) std::erase(sources, source);
}

// The findings are a line with the numbers of the faulty sources, then a line for each choice that was made by timing.
std::string Selector::rehearse(const std::function<void()>& calls) {
  rehearsing_ = true;
  const ScopeExit end([this] { rehearsing_ = false; });
  // A source that turns out to be faulty may have been chosen for earlier calls, which must then choose again.
  for (size_t known = SIZE_MAX; std::exchange(known, faulty_.size()) != faulty_.size();) calls();

  std::string findings;
  for (const Source source : faulty_) findings += fmt::format("{} ", static_cast<int>(source));
  for (const auto& [name, sources] : choices_) {
    if (sources.size() > 1) findings += fmt::format("\n{} {}", static_cast<int>(sources.front()), name);
  }
  return findings;
}

bool Selector::adopt(std::span<const std::string> findings) {
  std::set<std::string> lists_of_faults, settled;
  for (size_t rank = 0; rank < findings.size(); ++rank) {
    std::istringstream text(findings[rank]);
    std::string line;
    std::getline(text, line);
    lists_of_faults.insert(line);
    std::istringstream faults(line);
    for (int number = 0; faults >> number;) {
      const auto source = static_cast<Source>(number);
      if (faulty_.contains(source)) continue;
      log_->print(fmt::format("falling back from {} on every rank, as it failed its self-check on rank {}",
                              source_name(source), rank));
      add_faulty(source);
    }
    // Replicas must round alike, so the first rank that timed a call decides for all that share it.
    for (int number = 0; text >> number && std::getline(text >> std::ws, line);) {
      const auto choice = choices_.find(line);
      if (choice == choices_.end() || !settled.insert(line).second) continue;
      std::ranges::stable_partition(choice->second, [&](Source own) { return own == static_cast<Source>(number); });
    }
  }
  return lists_of_faults.size() > 1;
}

}  // namespace weft::detail::cuda
