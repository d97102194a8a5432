#include "weft/mesh/collectives.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/coordinates.h"
#include "weft/mesh/segments.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recorder.h"

namespace weft {

using namespace detail;

namespace {

/// Its operands are each transfer's input and output in turn.
class CommunicatorCall final : public CollectiveCall {
 public:
  CommunicatorCall(Communication communication, DeviceMesh mesh, Collective collective)
      : CollectiveCall(std::move(communication)), mesh_(std::move(mesh)), collective_(std::move(collective)) {}

  void start(std::span<const View> views) override {
    for (size_t i = 0; i < collective_.transfers.size(); ++i) {
      collective_.transfers[i].input = views[2 * i].data;
      collective_.transfers[i].output = views[2 * i + 1].data;
    }
    ticket_ = communicator_.start(collective_);
  }

  void wait() override { communicator_.wait(*std::exchange(ticket_, std::nullopt), mesh_.deadline()); }

  void abandon() override {
    if (std::exchange(ticket_, std::nullopt)) communicator_.abandon();
  }

  std::shared_ptr<CollectiveCall> duplicate() const override {
    return std::make_shared<CommunicatorCall>(communication, mesh_, collective_);
  }

 private:
  DeviceMesh mesh_;
  Communicator& communicator_ = mesh_.communicator();
  Collective collective_;
  std::optional<Communicator::Ticket> ticket_;  ///< Set while it is in flight.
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

double bytes_sent(const Collective& collective, int size) {
  double bytes = 0;
  for (const auto& [input, output, dtype, counts] : collective.transfers) {
    int64_t elements = std::reduce(counts.begin(), counts.end());
    for (int rank = 0; collective.kind == Collective::Kind::all_to_all && rank < size; ++rank) {
      elements -= counts[rank * (size + 1)];  // What a rank keeps.
    }
    bytes += static_cast<double>(elements * size_of(dtype));
  }
  const double ranks = size, others = (ranks - 1) / ranks;
  switch (collective.kind) {
    case Collective::Kind::all_gather:
    case Collective::Kind::reduce_scatter: return bytes * others;
    case Collective::Kind::all_reduce: return bytes * 2 * others;
    case Collective::Kind::all_to_all: return bytes / ranks;
    default: return bytes;
  }
}

Communication communication_of(const DeviceMesh& mesh, const Collective& collective, std::string_view contents) {
  Communication result{.kind = collective.kind,
                       .communicator = &mesh.communicator(),
                       .axes = axes_of(mesh),
                       .bytes = bytes_sent(collective, mesh.size())};
  if (!is_point_to_point(collective.kind)) {
    result.description = describe(collective);
    return result;
  }
  result.peer_offset = mesh.ranks()[collective.peer] - mesh.root().rank();
  result.description = contents;
  for (const Transfer& transfer : collective.transfers) {
    if (contents.empty()) result.description += fmt::format("{} {} ", transfer.counts[0], name_of(transfer.dtype));
  }
  if (contents.empty()) result.description += "values";
  return result;
}

bool is_in_place(const TensorTransfer& transfer) {
  return transfer.input.buffer() == transfer.output.buffer() &&
         transfer.input.byte_offset() == transfer.output.byte_offset();
}

/// The parts of one collective instruction.
struct Prepared {
  Prepared(const DeviceMesh& mesh, Collective::Kind kind, std::span<const TensorTransfer> transfers, int peer,
           std::string_view contents) {
    Collective collective{.kind = kind, .peer = peer, .label = mesh.device().recorder().context().scope};
    for (const auto& [input, output, counts] : transfers) {
      collective.transfers.push_back({.dtype = (input ? input : output).dtype(), .counts = counts});
      operands.insert(operands.end(), {input, write_to(output)});
    }
    check_tensors(mesh, collective, transfers);
    std::string axes;
    for (const MeshAxis& axis : mesh.shape()) axes += (axes.empty() ? "" : ",") + axis.name;
    Communication communication = communication_of(mesh, collective, contents);
    action = {.name = fmt::format("{}({})", name_of(kind), axes),
              .kind = InstructionKind::collective,
              .collective = std::make_shared<CommunicatorCall>(std::move(communication), mesh, std::move(collective))};
  }

  Action action;
  std::vector<Operand> operands;
};

}  // namespace

void emit_collective(const DeviceMesh& mesh, Collective::Kind kind, std::span<const TensorTransfer> transfers, int peer,
                     std::string_view contents) {
  Prepared prepared(mesh, kind, transfers, peer, contents);
  if (mesh.size() == 1) {
    if (std::ranges::all_of(transfers, is_in_place)) return;
    const auto copy = [call = prepared.action.collective](std::span<const View> views) {
      call->start(views);
      call->wait();
    };
    prepared.action = {.name = "copy", .run = copy, .kind = InstructionKind::elementwise};
  }
  mesh.device().recorder().emit(std::move(prepared.action), prepared.operands);
}

Emitted detail::start_collective(const DeviceMesh& mesh, Collective::Kind kind,
                                 std::span<const TensorTransfer> transfers) {
  Prepared prepared(mesh, kind, transfers, 0, {});
  return mesh.device().recorder().start(std::move(prepared.action), prepared.operands);
}

}  // namespace weft
