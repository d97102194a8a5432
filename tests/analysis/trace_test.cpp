#include <gmock/gmock.h>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/train/io/json.h"
#include "weft/weft.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_DEVICE_SUITE(Tracing);

struct Slice {
  std::string name;
  std::string module;
  int64_t begin = 0, end = 0;  ///< In nanoseconds.
};

/// By the names of the rank and the track, as in "rank 0 (dp 0)/compute". Slices of one track must not overlap.
std::map<std::string, std::vector<Slice>> read_tracks(const Timeline& timeline) {
  std::map<int64_t, std::string> ranks, names;
  std::map<int64_t, int64_t> busy_until;
  std::map<std::string, std::vector<Slice>> tracks;
  for (const JsonField& event : JsonField::parse(timeline.json, "the trace")["traceEvents"].elements()) {
    const int64_t process = event["pid"].integer(1, 99), thread = event["tid"].integer(1, 9999);
    const std::string& name = event["name"].string();
    if (event["ph"].string() == "M") {
      (name == "process_name" ? ranks[process] : names[thread]) = event["args"]["name"].string();
      continue;
    }
    const int64_t begin = std::llround(event["ts"].number(0, 1e9) * 1e3);
    const int64_t end = begin + std::llround(event["dur"].number(0, 1e9) * 1e3);
    EXPECT_LE(std::exchange(busy_until[thread], end), begin) << name;
    tracks[ranks.at(process) + "/" + names.at(thread)].push_back({name, event["args"]["module"].string(), begin, end});
  }
  return tracks;
}

TEST_P(Tracing, ShowsEveryInstructionOfReplayedStepsWithCollectivesBesideCompute) {
  const Plan plan = plan_step({{"dp", 2}}, workload_of({}), {{.device = GetParam().device}});
  size_t instructions = 0;
  for (const PlannedProgram& program : plan[1].programs) instructions += program.instructions->size();

  Timeline timeline;
  Floats traced_losses;
  on_mesh({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    LlamaRank rank({}, mesh);
    std::vector<Batch> batches(5);
    for (int step = 0; step < 5; ++step) batches[step] = rank.batch(step);
    Floats losses;
    const auto take_steps = [&](int count) {
      while (count-- > 0) losses.push_back(static_cast<float>(rank.trainer.step(batches[losses.size()]).loss));
    };
    take_steps(2);
    Trace trace(mesh);
    take_steps(2);
    const Timeline own = trace.finish();
    take_steps(1);
    EXPECT_EQ(own.json.empty(), mesh.rank() != 0);
    if (mesh.rank() == 0) std::tie(timeline, traced_losses) = std::pair(own, losses);
  });
  Floats losses = train({.steps = 5}, {{"dp", 2}}, launch_options()).losses;
  losses.pop_back();
  EXPECT_EQ(traced_losses, losses);

  const auto tracks = read_tracks(timeline);
  const std::vector<Slice>& compute = tracks.at("rank 1 (dp 1)/compute");
  EXPECT_EQ(compute.size(), 2 * instructions);
  for (const char* collective : {"all_gather(dp)", "reduce_scatter(dp)"}) {
    EXPECT_TRUE(std::ranges::any_of(tracks.at("rank 1 (dp 1)/in flight over dp=2"), [&](const Slice& flight) {
      return flight.name == collective && std::ranges::any_of(compute, [&](const Slice& kernel) {
               return kernel.name.starts_with("linear") && flight.begin < kernel.begin && kernel.end < flight.end;
             });
    })) << collective;
  }

  double total = 0;
  for (const Named<double>& row : timeline.seconds) total += row.item;
  const std::vector<Slice>& other = tracks.at("rank 0 (dp 0)/compute");
  EXPECT_NEAR(total, (compute.back().end - compute[0].begin + other.back().end - other[0].begin) / 2e9, 1e-9);
}

TEST(Trace, KeepsNamesAsTextAndFinishesOnce) {
  const std::string name = "a \"quoted\\\" name,\non two lines";
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    Trace trace(mesh);
    const ContextGuard context(mesh.device().recorder(), name);
    emit_map(mesh, name.c_str(), formulas::Fill{}, {write_to(Tensor::empty(mesh.device(), {1}, DType::f32))});
    const Timeline timeline = trace.finish();
    const Slice slice = read_tracks(timeline).at("rank 0 (dp 0)/compute").at(0);
    EXPECT_EQ(slice.name, name);
    EXPECT_EQ(slice.module, name);
    EXPECT_EQ(timeline.seconds.at(0).name, name);
    EXPECT_TRUE(fails_with({"finished already"}, [&] { trace.finish(); }));
  });
}

TEST(Trace, ItsTableIsShortAndAddsUp) {
  Timeline timeline{.seconds = {{"linear", 1.2}}};
  for (int i = 0; i < 20; ++i) timeline.seconds.push_back({"small", 0.04});
  const std::string table = time_table(timeline, 2);
  EXPECT_EQ(std::ranges::count(table, '\n'), 14);
  EXPECT_THAT(table, ::testing::ContainsRegex("linear +600.00 ms +60.0%.*the rest +200.00 ms.*a step +1000.00 ms"));
}

}  // namespace
}  // namespace weft::testing
