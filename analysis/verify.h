#pragma once

#include <optional>
#include <string>

#include "weft/analysis/workload.h"
#include "weft/launch/launch.h"

namespace weft {

struct VerifyOptions {
  LaunchOptions launch;
  /// How far a tensor may be from that of one device, relative to its norm. By default what rounding explains.
  std::optional<double> tolerance;
};

/// How one tensor of the mesh's step compares with that of one device.
struct Comparison {
  std::string tensor;  ///< Such as "the output" or "the gradient of input 1".
  std::string op;      ///< Empty for a parameter's gradient, the loss and the gradient's norm.
  std::string path;    ///< Of the module or the parameter.
  std::string source;  ///< The line that called the module.
  std::string shape;
  std::string layout;  ///< On the mesh.
  double error = 0;    ///< The norm of the difference over that of the tensor.
};

struct Verdict {
  size_t compared = 0;  ///< Tensors.
  double tolerance = 0;
  /// The first tensor past the tolerance, in the order of the step; if there is none, the one that came closest.
  Comparison worst;
  bool reports = true;  ///< Where each rank is a process, true in only one of them.

  bool agrees() const { return worst.error <= tolerance; }
};

/// Runs one step of `workload` on the mesh, then one on rank 0 alone with the same samples, and compares every op's
/// outputs, the gradients that it gives its inputs, the parameters' gradients, the loss and the gradient's norm.
/// The second mesh has the same axes, all of size 1. Under a launcher, every process calls this and gets the verdict.
/// Dropout is off if data-parallel ranks take several micro-batches.
Verdict verify_step(const MeshShape& mesh, const Workload& workload, const VerifyOptions& options = {});

/// A few lines for a person to read.
std::string to_string(const Verdict& verdict);

}  // namespace weft
