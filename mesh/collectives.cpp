#include "weft/mesh/collectives.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/segments.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recorder.h"

namespace weft {
namespace {

/// The state behind a collective's Action. Recipes copy actions, so it may be in flight more than once.
class Runs {
 public:
  Runs(DeviceMesh mesh, Collective collective) : mesh_(std::move(mesh)), idle_{{std::move(collective)}} {}

  /// `views` are each transfer's input and output in turn.
  void start(std::span<const View> views) {
    if (idle_.empty()) idle_.push_back(started_.front());
    Run& run = idle_.front();
    for (size_t i = 0; i < run.collective.transfers.size(); ++i) {
      run.collective.transfers[i].input = views[2 * i].data;
      run.collective.transfers[i].output = views[2 * i + 1].data;
    }
    run.ticket = communicator_.start(run.collective);
    started_.splice(started_.end(), idle_, idle_.begin());
  }

  void wait() {
    idle_.splice(idle_.begin(), started_, started_.begin());
    communicator_.wait(idle_.front().ticket, mesh_.deadline());
  }

  void abandon() {
    if (!started_.empty()) communicator_.abandon();
    idle_.splice(idle_.end(), started_);
  }

 private:
  struct Run {
    Collective collective;
    Communicator::Ticket ticket = 0;
  };

  DeviceMesh mesh_;
  Communicator& communicator_ = mesh_.communicator();
  std::list<Run> idle_, started_;
};

/// Throws unless the tensors hold what the counts ask of this rank.
void check_tensors(const DeviceMesh& mesh, const Collective& collective, std::span<const TensorTransfer> transfers) {
  check_well_formed(collective, mesh.rank(), mesh.size());
  std::vector<TransferSegment> segments;
  find_segments(collective, mesh.rank(), mesh.size(), segments);
  for (const TransferSegment& segment : segments) {
    const DType dtype = collective.transfers[segment.transfer].dtype;
    const auto check_side = [&](const char* side, int rank, const Tensor& tensor, int64_t offset) {
      if (rank != TransferSegment::kEveryRank && rank != mesh.rank()) return;
      const int64_t needed = offset / size_of(dtype) + segment.count;
      if (tensor && (tensor.contiguous() || tensor.rows() == 1) && tensor.dtype() == dtype && tensor.size() >= needed) {
        return;
      }
      fail("{}: rank {} needs a contiguous {} {} of at least {} elements, and has {}.", describe(collective),
           mesh.root().rank(), name_of(dtype), side, needed,
           tensor ? fmt::format("a {}{} tensor {}", tensor.contiguous() ? "" : "strided ", name_of(tensor.dtype()),
                                to_string(tensor.shape()))
                  : "none");
    };
    check_side("input", segment.from, transfers[segment.transfer].input, segment.input_offset);
    check_side("output", segment.to, transfers[segment.transfer].output, segment.output_offset);
  }
}

Traffic traffic_of(const DeviceMesh& mesh, const Collective& collective) {
  Traffic traffic;
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    for (const int axis : mesh.root_axes(dim)) traffic.axes |= uint64_t{mesh.root().shape()[axis].size > 1} << axis;
  }
  for (const auto& [input, output, dtype, counts] : collective.transfers) {
    int64_t elements = std::reduce(counts.begin(), counts.end());
    for (int rank = 0; collective.kind == Collective::Kind::all_to_all && rank < mesh.size(); ++rank) {
      elements -= counts[rank * (mesh.size() + 1)];  // What a rank keeps.
    }
    traffic.bytes += static_cast<double>(elements * size_of(dtype));
  }
  const double ranks = mesh.size(), others = (ranks - 1) / ranks;
  switch (collective.kind) {
    case Collective::Kind::all_gather:
    case Collective::Kind::reduce_scatter: traffic.bytes *= others; break;
    case Collective::Kind::all_reduce: traffic.bytes *= 2 * others; break;
    case Collective::Kind::all_to_all: traffic.bytes /= ranks; break;
    default: break;
  }
  return traffic;
}

bool is_in_place(const TensorTransfer& transfer) {
  return transfer.input.buffer() == transfer.output.buffer() &&
         transfer.input.byte_offset() == transfer.output.byte_offset();
}

}  // namespace

Action collective_action(const DeviceMesh& mesh, Collective collective) {
  const Traffic traffic = traffic_of(mesh, collective);
  const auto runs = std::make_shared<Runs>(mesh, collective);
  if (mesh.size() == 1) {
    const auto copy = [runs](std::span<const View> views) {
      runs->start(views);
      runs->wait();
    };
    return {.name = "copy", .run = copy};
  }
  std::string axes;
  for (const MeshAxis& axis : mesh.shape()) axes += (axes.empty() ? "" : ",") + axis.name;
  Action action{.name = fmt::format("{}({})", name_of(collective.kind), axes),
                .run = [runs](std::span<const View> views) { runs->start(views); },
                .wait = [runs] { runs->wait(); },
                .lane = &mesh.communicator(),
                .abandon = [runs] { runs->abandon(); }};
  if (is_point_to_point(collective.kind)) {
    action.message = Message{collective.kind == Collective::Kind::send, collective.peer};
  } else {
    action.signature = describe(collective);
  }
  action.traffic = traffic;
  action.detail = CollectiveCall{mesh, std::move(collective)};
  return action;
}

void emit_collective(const DeviceMesh& mesh, Collective::Kind kind, std::span<const TensorTransfer> transfers,
                     int peer) {
  Recorder& recorder = mesh.device().recorder();
  Collective collective{.kind = kind, .peer = peer, .label = recorder.context().scope};
  std::vector<Operand> operands;
  for (const auto& [input, output, counts] : transfers) {
    collective.transfers.push_back({.dtype = (input ? input : output).dtype(), .counts = counts});
    operands.insert(operands.end(), {input, write_to(output)});
  }
  check_tensors(mesh, collective, transfers);
  if (mesh.size() == 1 && std::ranges::all_of(transfers, is_in_place)) return;

  recorder.emit(collective_action(mesh, std::move(collective)), operands);
}

}  // namespace weft
