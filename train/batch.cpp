#include "weft/train/batch.h"

#include "weft/dtensor/ops/loss.h"
#include "weft/runtime/error.h"

namespace weft {

Batch zero_batch(const DeviceMesh& data_mesh, int64_t samples, int64_t seq) {
  check(samples > 0 && seq > 0, "a batch needs at least one sequence of one token, not {} of {}.", samples, seq);
  const Shape shape{samples, seq};
  const Layout layout = Layout::replicated(2).with(data_mesh, std::vector<Placement>(data_mesh.ndim(), kBySample));
  const auto zeros = [&] {
    return DTensor(Tensor::zeros(data_mesh.device(), layout.local_shape(data_mesh, shape), DType::i32), data_mesh,
                   shape, layout);
  };
  return {zeros(), zeros()};
}

Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, int64_t seq, std::span<const int32_t> tokens,
                  std::span<const int32_t> targets) {
  check(rows > 0 && seq > 0 && tokens.size() == targets.size() && std::ssize(tokens) % seq == 0 &&
            std::ssize(tokens) <= rows * seq,
        "local_batch: {} tokens and {} targets are not up to {} sequences of {}.", tokens.size(), targets.size(), rows,
        seq);
  const auto padded = [&](std::span<const int32_t> given, int32_t padding) {
    std::vector<int32_t> values(given.begin(), given.end());
    values.resize(rows * seq, padding);
    return DTensor::from_local(Tensor::from_values(data_mesh.device(), {rows, seq}, values), data_mesh,
                               std::vector<Placement>(data_mesh.ndim(), kBySample),
                               Shape{rows * data_mesh.size(), seq});
  };
  return {padded(tokens, 0), padded(targets, kIgnoredTarget)};
}

}  // namespace weft
