// The time of each collective along each mesh axis, by size, with every result checked.
// Sizes and bandwidths are those of nccl-tests: the size is that of the largest buffer, algorithm bandwidth is size
// over time, and bus bandwidth scales that by the share of the data that has to cross each link.

#include "mesh_benchmark.h"
#include "weft/runtime/error.h"
#include "weft/runtime/tensor.h"

namespace weft::bench {
namespace {

using Kind = Collective::Kind;

/// Element `index` of `rank`'s input. Sums of these are exact.
float element(int64_t rank, int64_t index) { return static_cast<float>((index + 37 * rank) % 251); }

/// A collective over `ranks`, whose largest buffer has `piece` elements for each of them. A send goes round a ring.
struct Problem {
  Kind kind;
  int ranks;
  int64_t piece;

  int64_t whole() const { return piece * ranks; }
  int64_t inputs() const { return kind == Kind::all_gather ? piece : whole(); }
  int64_t outputs() const { return kind == Kind::reduce_scatter ? piece : whole(); }
  bool is_scattered() const {
    return kind == Kind::all_gather || kind == Kind::reduce_scatter || kind == Kind::all_to_all;
  }

  std::vector<int64_t> counts() const {
    if (!is_scattered()) return {whole()};
    return std::vector<int64_t>(kind == Kind::all_to_all ? ranks * ranks : ranks, piece);
  }

  double bus_share() const {
    const double others = (ranks - 1.0) / ranks;
    return kind == Kind::all_reduce ? 2 * others : is_scattered() ? others : 1;
  }

  float sum(int64_t index) const {
    float total = 0;
    for (int rank = 0; rank < ranks; ++rank) total += element(rank, index);
    return total;
  }

  float expected(int rank, int64_t index) const {
    switch (kind) {
      case Kind::all_gather: return element(index / piece, index % piece);
      case Kind::reduce_scatter: return sum(rank * piece + index);
      case Kind::all_reduce: return sum(index);
      case Kind::all_to_all: return element(index / piece, rank * piece + index % piece);
      case Kind::broadcast: return element(0, index);
      default: return element((rank + ranks - 1) % ranks, index);
    }
  }
};

Measurement measure(const DeviceMesh& group, const Problem& problem, int64_t iterations) {
  const int rank = group.rank(), ranks = group.size();
  std::vector<float> values(problem.inputs());
  for (int64_t i = 0; i < problem.inputs(); ++i) values[i] = element(rank, i);
  const Tensor input = Tensor::from_values(group.device(), {problem.inputs()}, values);
  const Tensor output = Tensor::zeros(group.device(), {problem.outputs()}, DType::f32);

  const bool ring = problem.kind == Kind::send;
  const std::vector<Transfer> transfers{{input.data(), output.data(), DType::f32, problem.counts()}};
  const Collective collective{problem.kind, transfers, ring ? (rank + 1) % ranks : 0};
  const Collective receive{Kind::receive, transfers, (rank + ranks - 1) % ranks};
  Communicator& communicator = group.communicator();
  const auto repeat = [&](int64_t times) {
    for (int64_t i = 0; i < times; ++i) {
      const Communicator::Ticket ticket = communicator.start(collective);
      if (ring) communicator.wait(communicator.start(receive), group.deadline());
      communicator.wait(ticket, group.deadline());
    }
  };
  repeat(1);
  group.device().fill(output.data(), std::byte{0xff}, output.size() * sizeof(float));
  const double seconds = time_together(group.root(), [&] { repeat(iterations); }) / iterations;

  values = output.values();
  for (int64_t i = 0; i < problem.outputs(); ++i) {
    if (values[i] == problem.expected(rank, i)) continue;
    fail("{} gave rank {} a wrong result: element {} is {}, not {}.", name_of(problem.kind), group.root().rank(), i,
         values[i], problem.expected(rank, i));
  }
  const double bytes = problem.whole() * sizeof(float), algorithm_bandwidth = bytes / seconds / 1e9;
  return {seconds,
          {{"bytes", bytes},
           {"algbw_GB/s", algorithm_bandwidth},
           {"busbw_GB/s", algorithm_bandwidth * problem.bus_share()}}};
}

std::vector<Case> list_cases(const DeviceMesh& mesh, int64_t min_bytes, int64_t max_bytes) {
  check(mesh.size() > 1, "collectives need a mesh of two or more ranks.");
  std::vector<DeviceMesh> groups;
  for (const MeshAxis& axis : mesh.shape()) {
    if (axis.size > 1) groups.push_back(mesh[axis.name]);
  }
  if (groups.size() > 1) groups.push_back(mesh);

  std::vector<Case> cases;
  for (const DeviceMesh& group : groups) {
    for (const Kind kind :
         {Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce, Kind::all_to_all, Kind::broadcast, Kind::send}) {
      for (int64_t bytes = min_bytes; bytes <= max_bytes; bytes *= 16) {
        const Problem problem{kind, group.size(), ceil_div<int64_t>(bytes, sizeof(float) * group.size())};
        cases.push_back({fmt::format("{}/{}/{}", name_of(kind), to_string(group.shape()), bytes),
                         [=](int64_t iterations) { return measure(group, problem, iterations); }});
      }
    }
  }
  return cases;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  int64_t min_bytes = 4 << 10, max_bytes = 16 << 20;
  return weft::bench::run_suite(
      argc, argv,
      {.description = "Times and checks each collective along each axis of a mesh.",
       .options = {{"--min-bytes", &min_bytes, "The first size; each next one is 16 times larger"},
                   {"--max-bytes", &max_bytes, "No size is larger"}},
       .cases = [&](const weft::DeviceMesh& mesh) { return weft::bench::list_cases(mesh, min_bytes, max_bytes); }});
}
