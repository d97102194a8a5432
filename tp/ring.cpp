#include "weft/tp/ring.h"

#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"

namespace weft::detail {
namespace {

/// With fewer rows than this in a piece, its GEMM loses more than the overlap gains.
constexpr int64_t kFewestRowsWorthCutting = 128;

}  // namespace

Ring::Ring(DeviceMesh axis, Split split, Shape whole_shape)
    : axis_(std::move(axis)), split_(split), whole_shape_(std::move(whole_shape)) {}

std::optional<Ring> Ring::find(Hop::Kind kind, const DeviceMesh& mesh, const Shape& shape, const Layout& from,
                               const Layout& to) {
  const AsyncTp when = mesh.device().recorder().options().async_tp;
  if (when == AsyncTp::never || shape.size() < 2) return std::nullopt;
  const std::vector<Hop> hops = route(mesh.shape(), shape, from, to);
  if (hops.size() != 1 || hops[0].kind != kind) return std::nullopt;
  const bool gathers = kind == Hop::Kind::all_gather;
  const Layout &cut = gathers ? hops[0].before : hops[0].after, &whole = gathers ? hops[0].after : hops[0].before;
  const auto [dim, split] = *cut.split_by(hops[0].axis);
  if (dim != 0) return std::nullopt;

  // The choice goes by the rows of rank 0, so that all ranks make the same one.
  const DeviceMesh axis = mesh.root_axis(split.axis);
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) {
    rows *= cut.range_at(mesh.shape(), coordinates_of(mesh.shape(), 0), shape, i).size();
  }
  if (when == AsyncTp::automatic && (!axis.communicator().suits_async_tp() || rows < kFewestRowsWorthCutting)) {
    return std::nullopt;
  }
  return Ring(axis, split, whole.local_shape(mesh, shape));
}

Shape Ring::piece_shape(int rank) const {
  Shape shape = whole_shape_;
  shape[0] = piece(rank).size();
  return shape;
}

Emitted Ring::start_exchange(int step, bool to_owner, const Tensor& input, const Tensor& output) const {
  const int size = axis_.size();
  std::vector<int64_t> counts(size * size);
  for (int from = 0; from < size; ++from) {
    const int to = (from + step) % size;
    counts[from * size + to] = product(piece_shape(to_owner ? to : from));
  }
  return start_collective(axis_, Collective::Kind::all_to_all, {{{input, output, counts}}});
}

void Ring::all_gather(const Tensor& own, const Tensor& whole, const std::function<void(Range)>& multiply) const {
  const Tensor sent = contiguous(axis_, own);
  std::vector<Emitted> exchanges;
  for (int step = 1; step < axis_.size(); ++step) {
    exchanges.push_back(start_exchange(step, false, sent, whole.slice(piece(ahead(-step)))));
  }
  emit_copy(axis_, sent, write_to(whole.slice(piece(axis_.rank()))));
  for (int step = 0; step < axis_.size(); ++step) {
    if (step > 0) axis_.device().recorder().wait(std::move(exchanges[step - 1]));
    multiply(piece(ahead(-step)));
  }
}

Tensor Ring::reduce_scatter(DType dtype, const std::function<void(Range, const Tensor&)>& multiply) const {
  Device& device = axis_.device();
  const Shape own_shape = piece_shape(axis_.rank());
  // Row r of `terms` is what rank r adds to this rank's piece.
  const Tensor terms = Tensor::empty(device, {axis_.size(), product(own_shape)}, dtype);
  const auto term_of = [&](int rank) { return terms.slice({rank, rank + 1}).reshape(own_shape); };

  std::vector<Emitted> exchanges;
  for (int step = 1; step < axis_.size(); ++step) {
    const Tensor term = Tensor::empty(device, piece_shape(ahead(step)), dtype);
    multiply(piece(ahead(step)), term);
    exchanges.push_back(start_exchange(step, true, term, term_of(ahead(-step))));
  }
  multiply(piece(axis_.rank()), term_of(axis_.rank()));
  for (Emitted& exchange : exchanges) device.recorder().wait(std::move(exchange));

  // The sum counts as the end of the product, so that cheap recompute keeps it instead of all the terms.
  Tensor total = Tensor::empty(device, own_shape, dtype);
  emit_kernel(axis_, {"sum", InstructionKind::gemm, 0}, &Kernels::sum,
              {.in = terms, .out = write_to(total.reshape({1, total.size()}))}, {});
  return total;
}

}  // namespace weft::detail
