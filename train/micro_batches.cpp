#include "weft/train/micro_batches.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

bool is_by_sample(const DTensor& tensor, const std::vector<Split>& splits) {
  const Layout& layout = tensor.layout();
  return layout.partial == 0 && layout.dims[0] == splits && tensor.to_local().contiguous() &&
         std::ranges::all_of(splits, [](Split split) { return split.grain == kBySample.grain; }) &&
         std::all_of(layout.dims.begin() + 1, layout.dims.end(), [](const auto& others) { return others.empty(); });
}

Batch make_like(const Batch& batch, int64_t samples, Tensor (*make)(Device&, Shape, DType)) {
  const Batch like = batch.transform([&](const DTensor& tensor) {
    Shape shape = tensor.shape();
    shape[0] = samples;
    const DeviceMesh& mesh = tensor.mesh();
    return DTensor(make(mesh.device(), tensor.layout().local_shape(mesh, shape), tensor.dtype()), mesh, shape,
                   tensor.layout());
  });
  like.for_each([](std::string_view name, DTensor tensor) { tensor.set_name(std::string(name)); });
  return like;
}

}  // namespace

Batch by_sample(const Batch& batch) {
  check(batch.samples() > 0, "the batch has no samples.");
  const std::vector<Split>& splits = batch.first().layout().dims[0];
  return batch.transform([&](const DTensor& tensor) {
    if (is_by_sample(tensor, splits)) return tensor;
    Layout wanted = Layout::replicated(tensor.ndim());
    for (const Split& split : splits) wanted.dims[0].push_back({split.axis, kBySample.grain});
    return DTensor(contiguous(tensor.mesh(), tensor.redistribute(wanted).to_local()), tensor.mesh(), tensor.shape(),
                   wanted);
  });
}

bool is_by_sample(const Batch& batch) {
  bool all = true;
  batch.for_each(
      [&](std::string_view, const DTensor& tensor) { all &= is_by_sample(tensor, batch.first().layout().dims[0]); });
  return all;
}

bool have_same_form(const Batch& a, const Batch& b) {
  bool same = true;
  a.for_each([&](std::string_view name, const DTensor& own) {
    const DTensor& other = b.find(name);
    same &= other && own.shape() == other.shape() && own.dtype() == other.dtype() && own.layout() == other.layout();
  });
  b.for_each([&](std::string_view name, const DTensor&) { same &= a.contains(name); });
  return same;
}

std::vector<int64_t> micro_batch_sizes(const Batch& batch, int64_t per_rank, int64_t count) {
  const int64_t samples = batch.samples();
  int64_t ranks = 1;
  for (const Split& split : batch.first().layout().dims[0]) ranks *= batch.mesh().shape()[split.axis].size;
  const int64_t full = ranks * (per_rank > 0 ? std::min(per_rank, samples) : ceil_div(samples, ranks * count));
  std::vector<int64_t> sizes;
  for (int64_t left = samples; left > 0; left -= full) sizes.push_back(std::min(left, full));
  return sizes;
}

Batch batch_like(const Batch& batch, int64_t samples) { return make_like(batch, samples, Tensor::zeros); }
Batch placeholders_like(const Batch& batch, int64_t samples) { return make_like(batch, samples, Tensor::placeholder); }

std::vector<int64_t> sample_numbers(const Batch& batch, const std::vector<Batch>& parts, size_t index) {
  const Batch& part = parts[index];
  int64_t earlier = 0;  // The same on every rank, since only the last part can be uneven.
  for (size_t i = 0; i < index; ++i) earlier += parts[i].first().to_local().shape()[0];
  // Each rank's samples in the batch and in the part, in the order of the ranks.
  std::vector<std::pair<Range, Range>> shares{{{0, batch.samples()}, {0, part.samples()}}};
  for (const Split& split : batch.first().layout().dims[0]) {
    const int ranks = batch.mesh().shape()[split.axis].size;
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
  batch.for_each([&](std::string_view name, const DTensor& tensor) {
    const Tensor &from = tensor.to_local(), &to = part[name].to_local();
    const int64_t sample_bytes = product(std::span(to.shape()).subspan(1)) * size_of(to.dtype());
    to.device().copy(to.data(), from.data() + first * sample_bytes, to.shape()[0] * sample_bytes);
  });
  return first + part.first().to_local().shape()[0];
}

}  // namespace weft::detail
