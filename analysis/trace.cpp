#include "weft/analysis/trace.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "weft/analysis/cuts.h"
#include "weft/analysis/json.h"
#include "weft/analysis/report.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/runtime/stopwatch.h"

namespace weft {

using namespace detail;

struct TracedSpan {
  std::string name;
  std::string scope;
  std::source_location source;
  std::optional<Communication> traffic;
  Instruction::Phase phase = Instruction::Phase::whole;
  size_t start = 0;  ///< For a wait, the index of its start; else its own.
  Range nanoseconds;
};

namespace {

constexpr const char* kBetween = "between instructions";

/// One rank's part of the list of events.
class EventWriter {
 public:
  explicit EventWriter(const DeviceMesh& mesh) : mesh_(mesh) {
    std::string coordinates;
    for (const MeshAxis& axis : mesh.shape()) {
      coordinates += fmt::format("{}{} {}", coordinates.empty() ? "" : ", ", axis.name, mesh[axis.name].rank());
    }
    add_metadata("process_name", 0, fmt::format("rank {} ({})", mesh.rank(), coordinates));
    add_metadata("thread_name", kCompute, "compute");
  }

  void add(const TracedSpan& span, const TracedSpan& start) {
    const char* verb = !span.traffic ? "" : span.phase == Instruction::Phase::start ? "start " : "wait ";
    add_slice(kCompute, verb + span.name, span, span.nanoseconds);
    if (!span.traffic || span.phase == Instruction::Phase::start) return;
    const Range flight{start.nanoseconds.begin, span.nanoseconds.end};
    add_slice(free_track(span.traffic->axes, flight), span.name, span, flight);
  }

  std::string text;

 private:
  static constexpr size_t kCompute = 1;

  struct Track {
    AxisSet axes = 0;
    int64_t busy_until = 0;
  };

  /// Slices of one track may not overlap, so collectives that are in flight together each need their own.
  size_t free_track(AxisSet axes, Range time) {
    const auto is_free = [&](const Track& track) { return track.axes == axes && track.busy_until <= time.begin; };
    const size_t index = std::ranges::find_if(tracks_, is_free) - tracks_.begin();
    if (index == tracks_.size()) {
      tracks_.push_back({axes});
      add_metadata("thread_name", kCompute + 1 + index, "in flight over " + to_string(axes_in(mesh_.shape(), axes)));
    }
    tracks_[index].busy_until = time.end;
    return kCompute + 1 + index;
  }

  /// Viewers take a thread's number to be unique over all processes.
  std::string place(size_t track) const {
    constexpr size_t kTracksPerRank = 100;
    return fmt::format(R"("pid":{},"tid":{})", mesh_.rank() + 1, (mesh_.rank() + 1) * kTracksPerRank + track);
  }

  void add_metadata(const char* kind, size_t track, const std::string& name) {
    text += fmt::format(
        ",\n"
        R"({{"ph":"M","name":"{}",{},"args":{{"name":{}}}}})",
        kind, place(track), json_string(name));
  }

  void add_slice(size_t track, const std::string& name, const TracedSpan& span, Range time) {
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","name":{},{},"ts":{:.3f},"dur":{:.3f},"args":{{"module":{},"source":{}{}}}}})",
        json_string(name), place(track), static_cast<double>(time.begin) / 1e3, static_cast<double>(time.size()) / 1e3,
        json_string(span.scope), json_string(to_string(span.source)),
        span.traffic ? fmt::format(R"(,"bytes":{:.0f})", span.traffic->bytes) : "");
  }

  const DeviceMesh& mesh_;
  std::vector<Track> tracks_;
};

std::vector<Named<double>> mean_seconds(const DeviceMesh& mesh, const std::vector<TracedSpan>& spans) {
  std::map<std::string, int64_t> own;
  for (size_t i = 0; i < spans.size(); ++i) {
    own[(spans[i].traffic ? "waiting for " : "") + spans[i].name] += spans[i].nanoseconds.size();
    if (i > 0) own[kBetween] += spans[i].nanoseconds.begin - spans[i - 1].nanoseconds.end;
  }
  std::string text;
  for (const auto& [name, nanoseconds] : own) text += fmt::format("{}{}{}", nanoseconds, ':' + name, '\0');

  std::map<std::string, double> means;
  gather_bytes(mesh, text, [&](const std::string& theirs) {
    std::istringstream fields(theirs);
    std::string name;
    for (int64_t nanoseconds = 0; std::getline((fields >> nanoseconds).ignore(), name, '\0');) {
      means[name] += static_cast<double>(nanoseconds) / 1e9 / mesh.size();
    }
  });
  std::vector<Named<double>> seconds;
  seconds.reserve(means.size());
  for (const auto& [name, mean] : means) seconds.push_back({name, mean});
  std::ranges::stable_sort(seconds, std::greater(), &Named<double>::item);
  return seconds;
}

}  // namespace

/// The stopwatch has a mark for the origin, and then two for each span.
class Trace::Log final : public InstructionObserver {
 public:
  explicit Log(Device& device) : stopwatch_(device.make_stopwatch()) {
    stopwatch_->mark();
    device.synchronize();
    origin_ = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  }

  /// On the wall clock, which is all that hosts have in common.
  int64_t origin() const { return origin_; }

  void begin(const Instruction& instruction) override {
    TracedSpan span{instruction.action.name, instruction.context.scope, instruction.context.source};
    if (instruction.asynchronous()) span.traffic = *instruction.communication();
    span.phase = instruction.phase;
    span.start = spans_.size();
    if (span.phase == Instruction::Phase::start) starts_[instruction.id] = span.start;
    if (span.phase == Instruction::Phase::wait) span.start = starts_.at(instruction.id);
    spans_.push_back(std::move(span));
    stopwatch_->mark();
  }

  void end(const Instruction& /*instruction*/) noexcept override {
    try {
      stopwatch_->mark();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  /// With their times counted from `zero`.
  std::vector<TracedSpan> take_spans(int64_t zero) {
    if (failure_) std::rethrow_exception(failure_);
    const std::vector<double> marks = stopwatch_->read();
    check(marks.size() == 1 + 2 * spans_.size(), "Trace: an error has left an instruction without its times.");
    const auto time = [&](size_t mark) { return origin_ - zero + std::llround(marks[mark] * 1e9); };
    for (size_t i = 0; i < spans_.size(); ++i) spans_[i].nanoseconds = {time(1 + 2 * i), time(2 + 2 * i)};
    return std::move(spans_);
  }

 private:
  std::unique_ptr<Stopwatch> stopwatch_;
  int64_t origin_ = 0;
  std::vector<TracedSpan> spans_;
  std::map<uint64_t, size_t> starts_;  ///< The latest start among `spans_`, by the id of its collective.
  std::exception_ptr failure_;
};

Trace::Trace(const DeviceMesh& mesh) : mesh_(mesh.root()), log_(std::make_shared<Log>(mesh.device())) {
  mesh.device().observe(log_);
}

Timeline Trace::finish() {
  check(log_ != nullptr, "Trace: it has been finished already; make a new one.");
  int64_t zero = INT64_MAX;
  for (const std::string& origin : all_gather_text(mesh_, std::to_string(log_->origin()), "ending a trace")) {
    zero = std::min<int64_t>(zero, std::stoll(origin));
  }
  const std::vector<TracedSpan> spans = std::exchange(log_, nullptr)->take_spans(zero);

  EventWriter events(mesh_);
  for (const TracedSpan& span : spans) events.add(span, spans[span.start]);
  Timeline timeline{.seconds = mean_seconds(mesh_, spans)};
  gather_bytes(mesh_, events.text, [&](const std::string& text) {
    timeline.json += timeline.json.empty() ? std::string(Timeline::kJsonStart) + text.substr(1) : text;
  });
  if (mesh_.rank() == 0) timeline.json += "\n]}\n";
  return timeline;
}

std::string time_table(const Timeline& timeline, int64_t steps) {
  constexpr size_t kMostRows = 12;
  check(steps > 0, "time_table: the number of steps must be positive, not {}.", steps);
  std::vector<Named<double>> rows = timeline.seconds;
  double total = 0;
  for (const Named<double>& row : rows) total += row.item;
  for (; rows.size() > kMostRows; rows.pop_back())
    rows[kMostRows - 1] = {"the rest", rows[kMostRows - 1].item + rows.back().item};
  rows.push_back({"a step", total});

  std::string text =
      fmt::format("Where a rank's time went, as a mean over the ranks and {} step{}:\n", steps, steps > 1 ? "s" : "");
  size_t width = 34;
  for (const Named<double>& row : rows) width = std::max(width, row.name.size());
  for (const auto& [name, seconds] : rows) {
    text += fmt::format("  {:<{}}{:>10.2f} ms{:>7.1f}%\n", name, width, 1e3 * seconds / static_cast<double>(steps),
                        total > 0 ? 100 * seconds / total : 0);
  }
  return text;
}

}  // namespace weft
