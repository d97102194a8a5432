#pragma once

#include <memory>
#include <string>

#include "weft/dtensor/dtensor.h"

namespace weft {

namespace detail {
class ParameterUnit;
struct ParameterState;
}  // namespace detail

/// Fresh values are normal with this mean and deviation, and the same on every mesh.
struct Init {
  float mean = 0;
  float deviation = 0;
};

/// A trainable tensor: an f32 master weight, its copy in the compute type, and an f32 gradient, all sharded alike.
/// It has no memory until `materialize`. Copies of the handle are one parameter, which is how weights are tied.
class Parameter {
 public:
  /// An optional parameter that is absent.
  Parameter() = default;
  Parameter(Shape shape, Init init);

  explicit operator bool() const { return shared_ != nullptr; }
  bool operator==(const Parameter&) const = default;
  const Shape& shape() const;

  /// Splits it over the 1-D `mesh`, both as it is stored and as ops see it. This is what a parallel style does to a
  /// weight, so it comes before fully_shard and materialize. Asking again for the same split does nothing.
  void shard(const DeviceMesh& mesh, Shard placement) const;

  /// The tensor that ops use, in the compute type and with FSDP's shards gathered. Null if the parameter is absent.
  DTensor value() const;
  /// What its layer multiplies in. See `set_gemm_dtype`.
  GemmDType gemm_dtype() const;
  /// The same as `value`, for `linear` or `swiglu_experts` with that GemmDType. If the weight is gathered or held in
  /// 8 bits, this leaves it so, and no other op can read the result.
  DTensor gemm_value() const;

  /// This rank's shard of the master weight. The compute copy follows `set_values`, `load_state` and ops that write it.
  DTensor master() const;
  /// Brings the compute copy up to date after any other write to the master weight, as through its address.
  void refresh() const;
  /// Sets the whole parameter from row-major values on the host, of which this rank reads only its own.
  void assign(std::span<const float> values) const;
  /// Sets it from a tensor of its shape, in any layout and type. Every rank calls it.
  /// Inside a Trainer's loss function it takes effect after the update, as the mean over the step's calls.
  void assign(const DTensor& value) const;

  /// The sum of the gradients since the last update, sharded as the master weight; null if there have been none.
  DTensor grad() const;
  void zero_grad() const;

  /// Leaves it out of backward and of updates. Frozen before `materialize`, it is held once, in the compute type, which
  /// is then the type of `master()` too. It gets no gradient or optimizer memory.
  void freeze() const;
  bool frozen() const;

  /// For weft's own parallel styles and optimizers.
  detail::ParameterState& state() const;
  const std::shared_ptr<detail::ParameterUnit>& unit() const;

 private:
  friend class detail::ParameterUnit;
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace weft
