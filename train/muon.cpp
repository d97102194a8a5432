#include "weft/train/muon.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"
#include "weft/train/matrix_owners.h"
#include "weft/train/newton_schulz.h"

namespace weft {

using namespace detail;

namespace {

/// The parameters that make up one matrix, by their indices among the rule's.
using MuonMatrix = std::vector<size_t>;

/// Those of all pipeline stages, so that every rank finds the same mistakes.
std::vector<MuonMatrix> muon_matrices(const Muon& rule, const std::vector<TrainedParameter>& parameters) {
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Shape& shape = parameters[i].parameter.shape();
    check(shape.size() == 2,
          "Muon: it takes only matrices, but \"{}\" has the shape {}. Give Muon to a ParameterGroup whose pattern or "
          "filter leaves that out, or give it another rule in an earlier group.",
          parameters[i].name, to_string(shape));
    index_of[parameters[i].name] = i;
  }

  std::vector<MuonMatrix> matrices;
  for (const std::vector<std::string>& names : rule.joined) {
    MuonMatrix& matrix = matrices.emplace_back();
    for (const std::string& name : names) {
      const auto found = index_of.extract(name);
      check(!found.empty(), "Muon: \"{}\" can't be joined, since this rule doesn't train it or has joined it already.",
            name);
      matrix.push_back(found.mapped());
      const ParameterState &first = parameters[matrix[0]].parameter.state(),
                           &own = parameters[found.mapped()].parameter.state();
      check(own.shape[1] == first.shape[1] && own.stage == first.stage,
            R"(Muon: to be joined, "{}" {} and "{}" {} must have as many columns, and be in one pipeline stage.)",
            names[0], to_string(first.shape), name, to_string(own.shape));
    }
  }
  std::erase(matrices, MuonMatrix{});
  for (const auto& [name, index] : index_of) matrices.push_back({index});
  return matrices;
}

float direction_scale(Muon::Scale scale, const Shape& shape) {
  const auto rows = static_cast<float>(shape[0]), cols = static_cast<float>(shape[1]);
  return scale == Muon::Scale::original ? std::sqrt(std::max(1.0F, rows / cols))
                                        : 0.2F * std::sqrt(std::max(rows, cols));
}

/// `scales` has the direction's scale for each of the rule's parameters.
MatrixWork muon_work(const Muon& rule, const GroupUpdate& group, const std::vector<float>& scales) {
  const auto give = [&](size_t id, const Tensor& direction) {
    const TrainedParameter& member = group.state().parameters[id];
    const Tensor& grad = member.parameter.state().grad.local;
    const Tensor momentum = slab_view(group.state().slabs[0].item, member.offset, grad.shape());
    const auto rate = static_cast<float>(1 - rule.momentum);
    emit_map(group.mesh(), "muon.momentum", formulas::MuonMomentum{rate, rule.nesterov ? rate : 0},
             {grad, momentum, group.grad_scale(), write_to(momentum), write_to(direction)});
  };
  const auto transform = [&](const Tensor& whole) {
    return orthogonalize(group.mesh(), whole, {rule.steps, static_cast<float>(rule.epsilon)});
  };
  const auto take = [&](size_t id, const Tensor& direction) {
    const TrainedParameter& member = group.state().parameters[id];
    const ParameterState& state = member.parameter.state();
    emit_map(group.mesh(), "muon", formulas::MuonUpdate{scales[id], member.weight_decay, member.lr_scale},
             {state.master, direction, group.lr(), group.grad_scale(), write_to(state.master),
              write_to(state.compute.dtype() == DType::f32 ? Tensor{} : state.compute)});
  };
  return {give, transform, take};
}

}  // namespace

std::vector<std::string> Muon::state_names() const {
  check_setting("momentum", momentum, 1);
  check_setting("steps", steps, 100);
  check(static_cast<float>(epsilon) > 0, "Optimizer: epsilon must be positive, but is {}.", epsilon);
  return {"momentum_buffer"};
}

std::string Muon::settings() const {
  return fmt::format("momentum {}\nnesterov {}\nsteps {}\nepsilon {}\nscale {}\njoined {}", momentum, nesterov, steps,
                     epsilon, scale == Scale::original ? "original" : "match_rms_adamw", joined);
}

void Muon::update(GroupUpdate& group) const {
  const DeviceMesh& mesh = group.mesh();
  const std::vector<TrainedParameter>& parameters = group.state().parameters;
  AxisSet holders = axes_of(mesh);
  std::vector<bool> updated_here(parameters.size());
  for (const TrainedParameter& member : parameters) {
    if (const auto& stage = member.parameter.state().stage) holders &= ~axis_bit(stage->axis);
  }
  for (size_t i = 0; i < group.size(); ++i) updated_here[&group.member(i) - parameters.data()] = true;

  // Matrices travel together if the same axes shard them. A stage also lists the kinds that only other stages have,
  // because all ranks must make their communicators together.
  std::map<std::pair<AxisSet, DType>, std::vector<ShardedMatrix>> kinds;
  std::vector<float> scales(parameters.size());
  for (const MuonMatrix& ids : muon_matrices(*this, parameters)) {
    ShardedMatrix matrix;
    AxisSet sharding = 0;
    for (const size_t id : ids) {
      const ParameterState& state = parameters[id].parameter.state();
      sharding |= state.layout.sharded();
      if (updated_here[id]) matrix.parts.push_back({id, state.shape, state.layout});
    }
    std::vector<ShardedMatrix>& alike = kinds[{sharding, parameters[ids[0]].parameter.state().compute.dtype()}];
    if (matrix.parts.empty() || product(matrix.shape()) == 0) continue;
    for (const size_t id : ids) scales[id] = direction_scale(scale, matrix.shape());
    matrix.cost = orthogonalization_cost(matrix.shape());
    alike.push_back(std::move(matrix));
  }

  std::vector<uint64_t> roles(mesh.size());
  for (const auto& [kind, matrices] : kinds) {
    const auto [sharding, dtype] = kind;
    const MatrixOwners owners(mesh, sharding, holders & ~sharding);
    std::ranges::transform(owners.emit(matrices, dtype, muon_work(*this, group, scales)), roles, roles.begin(),
                           hash_combine);
  }
  group.set_roles(std::move(roles));
}

}  // namespace weft
