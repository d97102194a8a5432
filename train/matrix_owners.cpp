#include "weft/train/matrix_owners.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"
#include "weft/runtime/hash.h"

// Owner o of a round is shard o / R of replica o % R, where R is the number of replicas. All replicas have the same
// values, so each sends only the matrices that it owns to their owners, and then shares its results with the others.

namespace weft::detail {
namespace {

/// The rectangle of a matrix that one rank has of one part.
struct MatrixBlock {
  Tensor in(const Tensor& whole) const { return whole.slice(rows).columns(cols); }

  size_t matrix, id;
  Range rows, cols;
};

using MatrixBlocks = std::vector<MatrixBlock>;

int64_t elements_in(const MatrixBlocks& blocks) {
  return std::transform_reduce(blocks.begin(), blocks.end(), int64_t{0}, std::plus(),
                               [](const MatrixBlock& block) { return block.rows.size() * block.cols.size(); });
}

/// Calls `visit(block, view)` for blocks that lie one after another in `buffer`.
template <class Visit>
void for_each_block(const MatrixBlocks& blocks, const Tensor& buffer, const Visit& visit) {
  Range span;
  for (const MatrixBlock& block : blocks) {
    span = {span.end, span.end + block.rows.size() * block.cols.size()};
    visit(block, buffer.slice(span).reshape({block.rows.size(), block.cols.size()}));
  }
}

/// Returns the output, of `size` elements. On one rank, and where nothing moves, that is the input.
Tensor exchange_blocks(const DeviceMesh& mesh, CollectiveKind kind, const Tensor& input, std::vector<int64_t> counts,
                       int64_t size) {
  if (mesh.size() == 1 || std::ranges::max(counts) == 0) return input;
  const ContextGuard required(mesh.device().recorder(), ContextGuard::Required{});
  Tensor output = Tensor::empty(mesh.device(), {size}, input.dtype());
  emit_collective(mesh, kind, std::vector{TensorTransfer{input, output, std::move(counts)}});
  return output;
}

/// One rank's part in one round.
struct RoundEmitter {
  void emit(DType dtype, int64_t most_gathered) const {
    std::vector<MatrixBlocks> held(replicas.size());  // By the replica that owns them.
    for (size_t owner = 0; owner < round.size(); ++owner) add_blocks(owner, shards.rank(), held[owner % held.size()]);

    const Tensor sent = Tensor::empty(shards.device(), {elements_in(held[replicas.rank()])}, dtype);
    for (int replica = 0; replica < replicas.size(); ++replica) {
      if (replica == replicas.rank()) continue;
      for (const MatrixBlock& block : held[replica]) work.give(block.id, {});
    }
    for_each_block(held[replicas.rank()], sent,
                   [&](const MatrixBlock& block, const Tensor& view) { work.give(block.id, view); });
    share_with_replicas(held, transform_on_owners(sent), most_gathered);
  }

  /// Appends the blocks that `shard` has of the matrices of `owner`.
  void add_blocks(size_t owner, int shard, MatrixBlocks& blocks) const {
    const MeshShape mesh = shards.root().shape();
    const std::vector<int> coordinates = coordinates_of(mesh, shard_ranks[shard]);
    for (const size_t matrix : round[owner]) {
      int64_t first = 0;
      for (const auto& [id, shape, layout] : matrices[matrix].parts) {
        const Range rows = layout.range_at(mesh, coordinates, shape, 0);
        const Range cols = layout.range_at(mesh, coordinates, shape, 1);
        if (rows.size() > 0 && cols.size() > 0)
          blocks.push_back({matrix, id, {first + rows.begin, first + rows.end}, cols});
        first += shape[0];
      }
    }
  }

  /// Returns the results in the places that their inputs have in `sent`.
  Tensor transform_on_owners(const Tensor& sent) const {
    const size_t size = shards.size(), self = shards.rank() * replicas.size() + replicas.rank();
    std::vector<int64_t> there(size * size), back(size * size);
    MatrixBlocks owned;
    for (size_t to = 0, owner = replicas.rank(); owner < round.size(); ++to, owner += replicas.size()) {
      for (size_t from = 0; from < size; ++from) {
        MatrixBlocks blocks;
        add_blocks(owner, static_cast<int>(from), blocks);
        there[from * size + to] = back[to * size + from] = elements_in(blocks);
        if (owner == self) owned.insert(owned.end(), blocks.begin(), blocks.end());
      }
    }

    const Tensor buffer =
        exchange_blocks(shards, CollectiveKind::all_to_all, sent, std::move(there), elements_in(owned));
    if (self < round.size()) {
      for (const size_t matrix : round[self]) transform(matrix, owned, buffer);
    }
    return exchange_blocks(shards, CollectiveKind::all_to_all, buffer, std::move(back), sent.size());
  }

  /// Replaces the matrix's blocks in `buffer` with those of its result.
  void transform(size_t matrix, const MatrixBlocks& blocks, const Tensor& buffer) const {
    const Tensor whole = Tensor::empty(shards.device(), matrices[matrix].shape(), buffer.dtype());
    for_each_block(blocks, buffer, [&](const MatrixBlock& block, const Tensor& view) {
      if (block.matrix == matrix) emit_copy(shards, view, write_to(block.in(whole)));
    });
    const Tensor result = work.transform(whole);
    for_each_block(blocks, buffer, [&](const MatrixBlock& block, const Tensor& view) {
      if (block.matrix == matrix) emit_copy(shards, block.in(result), write_to(view));
    });
  }

  /// The results of many replicas could be the whole model, so they are gathered a few replicas at a time.
  void share_with_replicas(const std::vector<MatrixBlocks>& held, const Tensor& own, int64_t most_gathered) const {
    for (size_t next = 0; next < held.size();) {
      std::vector<int64_t> counts(held.size());
      MatrixBlocks blocks;
      int64_t total = 0;
      for (; next < held.size() && (total == 0 || total + elements_in(held[next]) <= most_gathered); ++next) {
        total += counts[next] = elements_in(held[next]);
        blocks.insert(blocks.end(), held[next].begin(), held[next].end());
      }
      for_each_block(blocks, exchange_blocks(replicas, CollectiveKind::all_gather, own, std::move(counts), total),
                     [&](const MatrixBlock& block, const Tensor& view) { work.take(block.id, view); });
    }
  }

  const DeviceMesh& shards;
  const DeviceMesh& replicas;
  const std::vector<ShardedMatrix>& matrices;
  const OwnersRound& round;
  const MatrixWork& work;
  std::vector<int> shard_ranks = shards.ranks();
};

DeviceMesh mesh_along(const DeviceMesh& mesh, AxisSet axes) {
  std::vector<std::string> names;
  for (const MeshAxis& axis : axes_in(mesh.shape(), axes)) names.push_back(axis.name);
  return mesh.slice(names);
}

/// The rank in `slice`, or in a slice parallel to it, of the whole mesh's rank at `coordinates`.
int rank_along(const DeviceMesh& slice, const std::vector<int>& coordinates) {
  std::vector<int> own(slice.ndim());
  for (int dim = 0; dim < slice.ndim(); ++dim) own[dim] = coordinates[slice.root_axes(dim)[0]];
  return rank_at(slice.shape(), own);
}

/// A rank's work follows from the forms of the matrices that it owns, and of those that it sends to other owners.
std::vector<uint64_t> roles_in(const std::vector<OwnersRound>& rounds, const std::vector<ShardedMatrix>& matrices,
                               const DeviceMesh& shards, const DeviceMesh& replicas) {
  const size_t width = replicas.size();
  std::vector<uint64_t> of_replica(width), of_owner(shards.size() * width);
  for (size_t round = 0; round < rounds.size(); ++round) {
    for (size_t owner = 0; owner < rounds[round].size(); ++owner) {
      std::string forms = std::to_string(round);
      for (const size_t matrix : rounds[round][owner]) {
        for (const auto& [id, shape, layout] : matrices[matrix].parts)
          forms += fmt::format(" {} {}", to_string(shape), to_string(layout, shards));
        forms += ';';
      }
      of_owner[owner] = hash_combine(of_owner[owner], hash_name(forms));
      of_replica[owner % width] = hash_combine(of_replica[owner % width], hash_name(forms));
    }
  }
  const DeviceMesh whole = shards.root();
  std::vector<uint64_t> roles(whole.size());
  for (int rank = 0; rank < whole.size(); ++rank) {
    const std::vector<int> coordinates = coordinates_of(whole.shape(), rank);
    const int replica = rank_along(replicas, coordinates);
    roles[rank] = hash_combine(of_replica[replica], of_owner[rank_along(shards, coordinates) * width + replica]);
  }
  return roles;
}

}  // namespace

Shape ShardedMatrix::shape() const {
  Shape whole{0, parts.front().shape[1]};
  for (const Part& part : parts) whole[0] += part.shape[0];
  return whole;
}

std::vector<OwnersRound> assign_owners(const std::vector<ShardedMatrix>& matrices, int ranks, int64_t room) {
  struct Load {
    double cost = 0;
    int64_t elements = 0;
    std::vector<size_t> matrices;
  };
  std::vector<size_t> order(matrices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t matrix) { return matrices[matrix].cost; });

  // The costliest matrix that is left goes to the idlest owner. The round ends when that one has no room for it.
  std::vector<OwnersRound> rounds;
  for (auto next = order.begin(); next != order.end();) {
    std::vector<Load> loads(std::min<ptrdiff_t>(ranks, order.end() - next));
    for (; next != order.end(); ++next) {
      Load& idlest = *std::ranges::min_element(loads, {}, &Load::cost);
      const int64_t elements = product(matrices[*next].shape());
      if (!idlest.matrices.empty() && idlest.elements + elements > room) break;
      idlest.cost += matrices[*next].cost;
      idlest.elements += elements;
      idlest.matrices.push_back(*next);
    }
    // A plan times the first rank, which must therefore be the one that the others wait for.
    std::ranges::stable_sort(loads, std::greater(), &Load::cost);
    OwnersRound& round = rounds.emplace_back();
    for (Load& load : loads) round.push_back(std::move(load.matrices));
  }
  return rounds;
}

MatrixOwners::MatrixOwners(const DeviceMesh& mesh, AxisSet sharding, AxisSet replicating)
    : shards_(mesh_along(mesh, sharding)), replicas_(mesh_along(mesh, replicating)) {
  shards_.communicator();
  replicas_.communicator();
}

std::vector<uint64_t> MatrixOwners::emit(const std::vector<ShardedMatrix>& matrices, DType dtype,
                                         const MatrixWork& work, int64_t least_room) const {
  // Larger rounds take fewer collectives and balance better. A rank that is alone gains nothing from them.
  constexpr int64_t kReplicasAtOnce = 4;
  const int ranks = shards_.size() * replicas_.size();
  int64_t room = least_room;
  for (const ShardedMatrix& matrix : matrices) room = std::max(room, 2 * product(matrix.shape()));

  const std::vector<OwnersRound> rounds = assign_owners(matrices, ranks, ranks > 1 ? room : 0);
  for (const OwnersRound& round : rounds)
    RoundEmitter{shards_, replicas_, matrices, round, work}.emit(dtype, kReplicasAtOnce * room);
  return roles_in(rounds, matrices, shards_, replicas_);
}

}  // namespace weft::detail
