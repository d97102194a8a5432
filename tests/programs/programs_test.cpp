// Draws whole programs, and checks that a Trainer, an eager loop on the same mesh, and one device all agree.
//
//   WEFT_FIRST_SEED=1000 WEFT_DRAWS=10000 build/bin/programs_test

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/programs/draw.h"
#include "tests/programs/run.h"
#include "tests/support/scratch.h"

namespace weft::programs {
namespace {

constexpr uint64_t kDefaultDraws = 60;

struct Precision {
  float rounding;  ///< The largest relative error of rounding once.
  double tolerance;
};
constexpr Precision kF32{0x1p-24F, 5e-5}, kBf16{0x1p-9F, 5e-2};

/// A few programs magnify rounding errors. They may differ by this many times what one rounding of their weights does.
constexpr double kSensitivityMargin = 8;

uint64_t from_environment(const char* name, uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

std::vector<RankOutcomes> run_on_threads(const Program& program) {
  std::vector<RankOutcomes> ranks(rank_count(program.mesh));
  run_on_mesh(program, [&](int rank, RankOutcomes outcomes) { ranks[rank] = std::move(outcomes); });
  return ranks;
}

std::vector<RankOutcomes> run_on_processes(const Program& program) {
  const testing::Scratch scratch;
  const std::filesystem::path folder = scratch.path(),
                              bin = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  std::vector<RankOutcomes> ranks(rank_count(program.mesh));
  std::vector<std::string> words{bin / "weft",
                                 "launch",
                                 "--nproc-per-node",
                                 std::to_string(ranks.size()),
                                 "--",
                                 bin / "programs_rank",
                                 std::to_string(program.seed),
                                 folder};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  pid_t launcher = 0;
  int status = 0;
  check(posix_spawn(&launcher, arguments[0], nullptr, nullptr, arguments.data(), environ) == 0, "can't start {}.",
        words[0]);
  check(waitpid(launcher, &status, 0) == launcher && status == 0, "the processes failed, with the errors above.");
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    ranks[rank] = {load_outcome(folder / fmt::format("recorded-{}", rank)),
                   load_outcome(folder / fmt::format("eager-{}", rank))};
  }
  return ranks;
}

struct Verdict {
  double error = 0;  ///< The largest, over all ranks and comparisons.
  double allowed = 0;
  bool sensitive = false;  ///< Whether more than the usual tolerance was allowed.
  std::string problems;
};

Verdict judge(const Program& program) try {
  const Precision precision = program.options.dtype == DType::f32 ? kF32 : kBf16;
  const Outcome one_device = run_on_one_device(program);
  const Difference nudged = compare(run_on_one_device(program, precision.rounding), one_device);
  check(std::isfinite(nudged.error), "one device disagrees with itself: {}", nudged.description);
  Verdict verdict{.allowed = std::max(precision.tolerance, kSensitivityMargin * nudged.error)};
  verdict.sensitive = verdict.allowed > precision.tolerance;

  const auto ranks = program.on_processes ? run_on_processes(program) : run_on_threads(program);
  for (size_t rank = 0; rank < ranks.size() && verdict.problems.empty(); ++rank) {
    const auto expect_same = [&](std::string_view pair, const Outcome& actual, const Outcome& expected) {
      const auto [error, description] = compare(actual, expected);
      verdict.error = std::max(verdict.error, error);
      if (error > verdict.allowed) verdict.problems += fmt::format("{}, on rank {}: {}\n", pair, rank, description);
    };
    expect_same("recorded against one device", ranks[rank].recorded, one_device);
    expect_same("recorded against eager", ranks[rank].recorded, ranks[rank].eager);
    expect_same("eager against one device", ranks[rank].eager, one_device);
  }
  return verdict;
} catch (const std::exception& error) {
  return {.error = INFINITY, .problems = fmt::format("{}\n", error.what())};
}

TEST(DrawnPrograms, GiveTheResultsOfOneDeviceWhetherRecordedOrEager) {
  const uint64_t first = from_environment("WEFT_FIRST_SEED", 0), draws = from_environment("WEFT_DRAWS", kDefaultDraws);
  uint64_t failed = 0, sensitive = 0;
  for (uint64_t seed = first; seed < first + draws; ++seed) {
    // The seed goes out first, so that a crash leaves it behind.
    fmt::print("seed {}: ", seed);
    std::fflush(stdout);
    const Program program = draw_program(seed);
    const Verdict verdict = judge(program);
    fmt::print("error {:.1e}, allowed {:.1e}\n", verdict.error, verdict.allowed);
    sensitive += verdict.sensitive ? 1 : 0;
    if (verdict.problems.empty()) continue;
    ++failed;
    ADD_FAILURE() << "WEFT_FIRST_SEED=" << seed << " WEFT_DRAWS=1\n" << verdict.problems << listing(program);
  }
  fmt::print("{} draws, of which {} failed and {} needed a wider tolerance\n", draws, failed, sensitive);
  EXPECT_LE(sensitive, 5 + draws / 10) << "So many programs magnify rounding errors that the comparison is weak.";
}

}  // namespace
}  // namespace weft::programs
