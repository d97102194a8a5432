#include "weft/nn/materialize.h"

#include <algorithm>

#include "weft/dtensor/quantized.h"
#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"
#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"

namespace weft {

using namespace detail;

namespace {

/// Draws `block`, which is this rank's part of the dimensions from `dim` on, at one index of those before. `first` is
/// where the whole block begins in the whole parameter.
void draw_block(const ParameterState& state, RandomOptions options, const Tensor& block, size_t dim, int64_t first) {
  const std::span<const int64_t> shape = std::span(state.shape).subspan(dim), local = block.shape();
  const auto begin = [&](size_t d) { return state.layout.local_range(state.mesh, state.shape, dim + d).begin; };
  Tensor matrix = block;
  if (shape.size() < 2) {
    options.first_col = shape.empty() ? 0 : begin(0);
    options.total_cols = product(shape);
  } else if (std::ranges::equal(shape.subspan(2), local.subspan(2))) {
    // As a matrix of its first dimension by the rest, a shard of either of the first two dimensions is a rectangle.
    options.first_row = begin(0);
    options.first_col = first + begin(1) * product(shape.subspan(2));
    options.total_cols = product(shape.subspan(1));
    matrix = matrix.reshape({local[0], product(local.subspan(1))});
  } else {
    for (int64_t i = 0; i < local[0]; ++i) {
      draw_block(state, options, block.slice({i, i + 1}).reshape({local.begin() + 1, local.end()}), dim + 1,
                 first + (begin(0) + i) * product(shape.subspan(1)));
    }
    return;
  }
  const bool rounds = matrix.dtype() != DType::f32;
  const Tensor drawn = rounds ? Tensor::empty(matrix.device(), matrix.shape(), DType::f32) : matrix;
  emit_kernel(state.mesh, "random_normal", &Kernels::random_normal, {.out = write_to(drawn)}, options);
  if (rounds) emit_copy(state.mesh, drawn, write_to(matrix));
}

void initialize(const ParameterState& state, uint64_t seed) {
  overwrite_weight(state.mesh, state.master, [&](const Tensor& master) {
    const auto [mean, deviation] = state.init;
    if (deviation == 0) return emit_map(state.mesh, "fill", formulas::Fill{mean}, {write_to(master)});
    draw_block(state, {.seed = seed, .stream = hash_name(state.name), .mean = mean, .deviation = deviation}, master, 0,
               0);
  });
}

/// Points a parameter at its span of the slabs. What a stage only borrows from another lies outside them.
void place(ParameterState& state, bool quantized) {
  const ParameterPlacement held = quantized ? state.quantized(state.mesh) : state;
  const bool borrowed = state.used_here && !state.owned_here(state.mesh);
  const Shape owned = held.master_layout().local_shape(state.mesh, held.shape);
  const auto working = [&](const Tensor& slab) {
    if (!borrowed) return slab_view(slab, state.span.begin, owned);
    const Tensor own = Tensor::zeros(slab.device(), {slab_size({held.padded_size(state.mesh)})}, slab.dtype());
    return slab_view(own, 0, held.layout.local_shape(state.mesh, held.shape));
  };
  state.master = slab_view(state.slabs->master, state.span.begin, owned);
  if (quantized)
    state.master = placeholder_for_quantized(state.master, state.master_layout().local_shape(state.mesh, state.shape));
  state.compute = working(state.slabs->compute);
  if (!state.frozen) state.grad = {state.layout, working(state.slabs->grad)};
}

/// Gives one set of slabs to `parameters`, which are either all frozen or all trained.
void allocate(std::vector<Parameter> parameters, const DeviceMesh& mesh, const MaterializeOptions& options) {
  if (parameters.empty()) return;
  // Parameters that an optimizer treats alike become neighbours, and a layer's weights stay so.
  std::ranges::stable_sort(parameters, {}, [](const Parameter& parameter) { return parameter.state().order(); });
  int64_t size = 0;
  for (const Parameter& parameter : parameters) {
    ParameterState& state = parameter.state();
    check_gemm_dtype(state.gemm_dtype, mesh.device(), options.dtype);
    const ParameterPlacement held = state.is_to_be_held_quantized() ? state.quantized(mesh) : state;
    state.span = {size, size + (state.owned_here(mesh) ? slab_size({held.padded_size(mesh)}) : 0)};
    size = state.span.end;
  }
  const bool trains = !parameters[0].frozen();
  const auto slabs = std::make_shared<Slabs>();
  slabs->compute = Tensor::zeros(mesh.device(), {size}, options.dtype);
  slabs->master =
      trains && options.dtype != DType::f32 ? Tensor::zeros(mesh.device(), {size}, DType::f32) : slabs->compute;
  if (trains) slabs->grad = Tensor::zeros(mesh.device(), {size}, DType::f32);

  for (const Parameter& parameter : parameters) {
    ParameterState& state = parameter.state();
    state.mesh = mesh.root();
    state.slabs = slabs;
    place(state, state.is_to_be_held_quantized());
    if (!parameter.unit()) std::make_shared<ParameterUnit>(state.name)->adopt({parameter});
    if (!state.used_here) parameter.unit()->update_members();
    // An adapter whose A is zero would never learn, and a base model's files have none to load.
    if ((options.initialize || state.is_adapter) && state.owned_here(mesh)) initialize(state, options.seed);
  }
  slabs->sync(mesh);
  slabs->compute.buffer()->allocation->refresh = [weak = std::weak_ptr(slabs), mesh] {
    if (const auto alive = weak.lock()) alive->sync(mesh);
  };
}

}  // namespace

void detail::borrow(const Parameter& parameter) {
  if (std::exchange(parameter.state().used_here, true)) return;
  place(parameter.state(), parameter.state().is_held_quantized());
  parameter.unit()->update_members();
}

void materialize(const Module& model, const DeviceMesh& mesh, const MaterializeOptions& options) {
  check(options.dtype != DType::i32, "materialize: the compute type must be f32 or bf16.");
  check(!mesh.device().recorder().recording(), "materialize: call it before recording begins.");
  std::vector<Parameter> trained, frozen;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.state().materialized()) continue;
    parameter.state().name = model.is_root() ? name : model.path() + '.' + name;
    (parameter.frozen() ? frozen : trained).push_back(parameter);
  }
  allocate(std::move(frozen), mesh, options);
  allocate(std::move(trained), mesh, options);
}

}  // namespace weft
