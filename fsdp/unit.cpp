#include "weft/fsdp/unit.h"

#include <algorithm>
#include <bit>

#include "weft/dtensor/quantized.h"
#include "weft/fsdp/equal_shards.h"
#include "weft/nn/parameter_state.h"

namespace weft::detail {
namespace {

/// A member as it is gathered. Each of its rows has its own scale, so a rank can round its shard to 8 bits first.
std::shared_ptr<ParameterState> as_gathered(const std::shared_ptr<ParameterState>& member) {
  if (!member->arrives_quantized()) return member;
  auto rounded = std::make_shared<ParameterState>(ParameterState{member->quantized(member->mesh)});
  rounded->mesh = member->mesh;
  rounded->compute = member->compute;
  if (member->is_held_quantized()) return rounded;
  const Tensor padded = Tensor::empty(member->mesh.device(), {rounded->padded_size(member->mesh)}, DType::bf16);
  rounded->compute = slab_view(padded, 0, quantized_shape(member->compute.shape()));
  emit_quantize(member->mesh, member->compute, rounded->compute);
  return rounded;
}

}  // namespace

FsdpUnit::FsdpUnit(std::string name, DeviceMesh shard_axis)
    : ParameterUnit(std::move(name)),
      axis_(std::move(shard_axis)),
      equal_shards_(axis_.device().kind() == DeviceKind::cuda && std::has_single_bit(axes_of(axis_))) {
  if (std::popcount(axes_of(axis_)) > 1) {
    // A collective for each axis would make a chain, of which only the first could start early. The communicator is
    // made now, since all ranks are here, and later only one stage of a pipeline would ask for it.
    axis_.communicator();
    set_reduction(
        {[axis = axis_](const DeviceMesh&, std::vector<Move> moves) { relocate_over(axis, std::move(moves)); }});
  }
  if (!equal_shards_) return;
  axis_ = axis_.root_axis(std::countr_zero(axes_of(axis_)));
  const auto reduce = [axis = axis_](const DeviceMesh& mesh, std::vector<Move> moves) {
    relocate(mesh, reduce_scatter_equal_shards(axis, std::move(moves)));
  };
  set_reduction({reduce, axis_.size()});
}

std::vector<Tensor> FsdpUnit::emit_gather() const {
  Members sent(members().size());
  std::ranges::transform(members(), sent.begin(), as_gathered);
  const auto shards_rows = [](const auto& member) {
    return !member->is_fully_sharded() || member->layout.dims[0] != member->compute_layout.dims[0];
  };
  if (equal_shards_ && std::ranges::all_of(sent, shards_rows)) return all_gather_equal_shards(axis_, sent);
  const std::vector<Tensor> gathered =
      side_by_side(sent, sent[0]->compute.dtype(), [&](size_t i) { return sent[i]->is_fully_sharded(); });
  std::vector<Move> moves;
  for (size_t i = 0; i < gathered.size(); ++i) {
    const ParameterState& member = *sent[i];
    moves.push_back({member.compute, member.shape, member.layout, member.compute_layout, write_to(gathered[i])});
  }
  return relocate_over(axis_, std::move(moves));
}

std::vector<Tensor> FsdpUnit::local_values() {
  Recorder& recorder = axis_.device().recorder();
  const ContextGuard overlap(recorder, Overlap::prefetch);
  std::vector<Tensor> locals;
  gather_ = Rematerializer::capture(recorder, [&] { locals = emit_gather(); });
  return locals;
}

void FsdpUnit::release() {
  ParameterUnit::release();
  if (const auto gather = std::exchange(gather_, nullptr)) gather->evict();
}

}  // namespace weft::detail
