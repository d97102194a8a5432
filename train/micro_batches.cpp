#include "weft/train/micro_batches.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/runtime/error.h"

namespace weft::detail {

Batch by_sample(const Batch& batch) {
  const auto& [tokens, targets] = batch;
  if (tokens.ndim() == 0 || targets.ndim() == 0 || tokens.shape()[0] != targets.shape()[0] || tokens.shape()[0] == 0) {
    fail("a batch needs the same number of samples, at least one, in its tokens {} and its targets {}.",
         to_string(tokens.shape()), to_string(targets.shape()));
  }
  const std::vector<Split>& splits = tokens.layout().dims[0];
  const auto arrange = [&](const DTensor& tensor) {
    const Layout& layout = tensor.layout();
    if (layout.partial == 0 && layout.dims[0] == splits && tensor.to_local().contiguous() &&
        std::ranges::all_of(splits, [](Split split) { return split.grain == kBySample.grain; }) &&
        std::all_of(layout.dims.begin() + 1, layout.dims.end(), [](const auto& others) { return others.empty(); })) {
      return tensor;
    }
    Layout wanted = Layout::replicated(tensor.ndim());
    for (const Split& split : splits) wanted.dims[0].push_back({split.axis, kBySample.grain});
    return DTensor(contiguous(tensor.mesh(), tensor.redistribute(wanted).to_local()), tensor.mesh(), tensor.shape(),
                   wanted);
  };
  return {arrange(tokens), arrange(targets)};
}

std::vector<int64_t> micro_batch_sizes(const Batch& batch, int64_t per_rank, int64_t count) {
  const int64_t samples = batch.tokens.shape()[0];
  int64_t ranks = 1;
  for (const Split& split : batch.tokens.layout().dims[0]) ranks *= batch.tokens.mesh().shape()[split.axis].size;
  const int64_t full = ranks * (per_rank > 0 ? std::min(per_rank, samples) : ceil_div(samples, ranks * count));
  std::vector<int64_t> sizes;
  for (int64_t left = samples; left > 0; left -= full) sizes.push_back(std::min(left, full));
  return sizes;
}

namespace {

Batch make_like(const Batch& batch, int64_t samples, Tensor (*make)(Device&, Shape, DType)) {
  const auto like = [&](const DTensor& tensor) {
    Shape shape = tensor.shape();
    shape[0] = samples;
    const DeviceMesh& mesh = tensor.mesh();
    return DTensor(make(mesh.device(), tensor.layout().local_shape(mesh, shape), tensor.dtype()), mesh, shape,
                   tensor.layout());
  };
  return {like(batch.tokens), like(batch.targets)};
}

}  // namespace

Batch batch_like(const Batch& batch, int64_t samples) { return make_like(batch, samples, Tensor::zeros); }
Batch placeholders_like(const Batch& batch, int64_t samples) { return make_like(batch, samples, Tensor::placeholder); }

std::vector<int64_t> sample_numbers(const Batch& batch, const std::vector<Batch>& parts, size_t index) {
  const Batch& part = parts[index];
  int64_t earlier = 0;  // The same on every rank, since only the last part can be uneven.
  for (size_t i = 0; i < index; ++i) earlier += parts[i].tokens.to_local().shape()[0];
  // Each rank's samples in the batch and in the part, in the order of the ranks.
  std::vector<std::pair<Range, Range>> shares{{{0, batch.tokens.shape()[0]}, {0, part.tokens.shape()[0]}}};
  for (const Split& split : batch.tokens.layout().dims[0]) {
    const int ranks = batch.tokens.mesh().shape()[split.axis].size;
    for (const auto& [all, taken] : std::exchange(shares, {})) {
      for (int i = 0; i < ranks; ++i) shares.emplace_back(split.piece(all, i, ranks), split.piece(taken, i, ranks));
    }
  }
  std::vector<int64_t> numbers;
  for (const auto& [all, taken] : shares) {
    for (int64_t i = 0; i < taken.size(); ++i) numbers.push_back(all.begin + earlier + i);
  }
  return numbers;
}

int64_t copy_samples(const Batch& batch, int64_t first, const Batch& part) {
  for (const auto member : {&Batch::tokens, &Batch::targets}) {
    const Tensor &from = (batch.*member).to_local(), &to = (part.*member).to_local();
    const int64_t sample_bytes = product(std::span(to.shape()).subspan(1)) * size_of(to.dtype());
    to.device().copy(to.data(), from.data() + first * sample_bytes, to.shape()[0] * sample_bytes);
  }
  return first + part.tokens.to_local().shape()[0];
}

}  // namespace weft::detail
