#pragma once

#include <functional>
#include <vector>

#include "weft/dtensor/dtensor.h"
#include "weft/launch/launch.h"

namespace weft {

struct OpInput {
  Shape shape;
  DType dtype = DType::f32;
  /// Row-major. If there are none they are drawn: floats with magnitudes from 1/8 to 1, or ids below `limit`.
  std::vector<float> values;
  int32_t limit = 2;
};

struct CheckOptions {
  /// Extents such as 2, 4 and 5 leave short and empty shards on these.
  std::vector<MeshShape> meshes = {{{"x", 3}}, {{"x", 2}, {"y", 2}}};
  /// A mesh on which the inputs have more combinations of layouts than this gets a seeded sample of them.
  int64_t most_cases = 256;
  /// Elements of each input whose gradient is checked by finite differences, if all floats in and out are f32.
  int64_t probes = 32;
  /// Between sharded and unsharded, as a share of a tensor's largest element; by default 2e-5, or 3e-2 with any bf16.
  std::optional<double> tolerance;
  uint64_t seed = 0;
  LaunchOptions launch{.device = DeviceKind::cpu, .kernels = {.threads = 1}};
};

/// Called on every rank's own thread.
using OpFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>&)>;

/// Tests a function of DTensors on fake devices. Unsharded, its gradients must agree with finite differences. With each
/// input as Replicate, Partial or any Shard on each mesh axis, every rank's outputs and gradients must agree with the
/// unsharded ones. The cases also vary grains, row strides, the layouts of the outputs' gradients, which inputs need a
/// gradient, and whether they have one already.
///
/// Throws an Error that describes the first failure and its layouts. Otherwise returns the number of sharded cases.
int64_t check_op(const OpFunction& function, const std::vector<OpInput>& inputs, const CheckOptions& options = {});

/// The same for a function with one output.
int64_t check_op(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                 const std::vector<OpInput>& inputs, const CheckOptions& options = {});

}  // namespace weft
