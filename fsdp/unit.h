#pragma once

#include <memory>
#include <string>
#include <vector>

#include "weft/nn/parameter_unit.h"
#include "weft/runtime/rematerializer.h"

namespace weft::detail {

/// The parameters of one `fully_shard` call. One all-gather takes them from their shards to the layouts that ops use,
/// and the `prefetch` pass starts it during the unit before. One reduce-scatter takes their gradients back, and the
/// `defer` pass lets it finish during the next unit's backward pass.
class FsdpUnit final : public ParameterUnit {
 public:
  FsdpUnit(std::string name, DeviceMesh shard_axis);

  /// Reshards: frees the gathered weights. If an op has saved one for backward, they are gathered again when it is
  /// read.
  void release() override;

 private:
  std::vector<Tensor> local_values() override;
  std::vector<Tensor> emit_gather() const;

  DeviceMesh axis_;
  bool equal_shards_;  ///< Whether it communicates as fsdp/equal_shards.h describes.
  std::shared_ptr<Rematerializer> gather_;
};

}  // namespace weft::detail
