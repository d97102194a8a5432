#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "weft/launch/launch.h"
#include "weft/train/batch.h"

// Google Benchmark over a mesh, whose ranks may be threads or processes. Rank 0 runs the library and writes its table
// and JSON; it tells the other ranks which case to run, and for how many iterations.

namespace weft::bench {

struct Measurement {
  double seconds = 0;  ///< For one iteration.
  std::map<std::string, double> counters;
};

struct Case {
  std::string name;
  /// Called on every rank. Rank 0's result is reported.
  std::function<Measurement(int64_t iterations)> run;
  int64_t iterations = 0;  ///< 0 leaves the number to Google Benchmark.
};

struct Option {
  std::string name;
  std::variant<std::string*, int64_t*, bool*> value;  ///< Holds the default. Numbers must be positive.
  std::string help;
};

struct Suite {
  std::string description;
  std::string mesh = "dp=2";    ///< The default of --mesh.
  std::vector<Option> options;  ///< Besides --mesh, --device, --threads, --linear, --timeout and Google Benchmark's.
  /// Called on every rank, and must list the same cases on all.
  std::function<std::vector<Case>(const DeviceMesh&)> cases;
  /// Facts for the head of the report.
  std::function<std::map<std::string, std::string>()> context;
};

/// The whole of a benchmark's `main`.
int run_suite(int argc, char** argv, const Suite& suite);

/// Every rank's `value`, in rank order.
std::vector<float> gather(const DeviceMesh& mesh, double value);

/// The seconds that `work` takes on the slowest rank, all starting together.
double time_together(const DeviceMesh& mesh, const std::function<void()>& work);

/// `batch` sequences of random tokens, sharded over `data`.
Batch random_batch(const DeviceMesh& data, int64_t batch, int64_t seq, int64_t vocabulary);

}  // namespace weft::bench
