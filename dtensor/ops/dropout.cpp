#include "weft/dtensor/ops/dropout.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/kernels/random.h"
#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

using namespace detail;

DTensor dropout(const OpArgument& x, float probability) {
  check(probability >= 0 && probability <= 1, "dropout: the probability must be from 0 to 1, not {}.", probability);
  Recorder& recorder = x.mesh().device().recorder();
  if (OpObserver* observer = recorder.op_observer(); observer && probability > 0)
    observer->observe_dropout(x, probability);
  RandomSource* const source = recorder.random_source();
  if (source == nullptr || probability == 0) return x;

  // Every rank draws the same mask for the same element, so the terms of a partial sum can be dropped one by one.
  OpCall op("dropout", {.factors = "... -> ...", .linear = true}, {x});
  const std::string& scope = recorder.context().scope;
  const int64_t samples = x.ndim() > 0 && x.shape()[0] % source->samples.size() == 0 ? source->samples.size() : 1;
  const std::vector<int64_t> strides = strides_of(x.shape());
  DropoutOptions options{.probability = probability,
                         .site = hash_name(scope) + (source->calls[scope]++ << 32),
                         .sample_size = std::max<int64_t>(1, product(x.shape()) / samples),
                         .whole = walk(op.input(0).shape(), strides)};
  for (size_t dim = 0; dim < x.ndim(); ++dim) options.whole.first += op.input_range(0, dim).begin * strides[dim];

  const auto emit = [mesh = op.mesh(), counter = source->counter, numbers = source->samples, options](
                        const char* name, const Tensor& in, const Operand& out) {
    emit_kernel(mesh, name, &Kernels::dropout, {.x = in, .counter = counter, .samples = numbers, .out = out}, options);
  };
  emit("dropout", op.input(0), write_to(op.output(0, op.common_type({0}))));
  return op.finish([emit](OpBackward& back) { emit("dropout.backward", back.grad(), back.into(0)); })[0];
}

Generator::Generator(const DeviceMesh& mesh, uint64_t seed) : skipped_(Tensor::zeros(mesh.device(), {}, DType::f32)) {
  // Each seed starts at its own place among 2^47, far from any other's.
  const formulas::RandomBits bits = formulas::philox(seed, 0, 0);
  const float digits[] = {static_cast<float>(bits.word[0] >> 8), static_cast<float>(bits.word[1] >> 9)};
  counter_ = DTensor(Tensor::from_values(mesh.device(), {2}, digits), mesh, {2}, Layout::replicated(1));
}

void Generator::advance(const Tensor& when) const {
  const Tensor low = counter_.to_local().slice({0, 1}), high = counter_.to_local().slice({1, 2});
  emit_map(counter_.mesh(), "count_up", formulas::CountUp{},
           {low, high, when ? when : scalar(counter_.mesh(), 1).to_local(), write_to(low), write_to(high)});
}

void Generator::skip_samples(int64_t count) const {
  const auto value = static_cast<float>(count);
  skipped_.device().upload(skipped_.data(), &value, sizeof value);
}

TrainingMode::TrainingMode(const Generator& generator, std::span<const int64_t> samples)
    : recorder_(generator.skipped_.device().recorder()), outer_(recorder_.random_source()) {
  const DeviceMesh& mesh = generator.counter_.mesh();
  std::vector<float> numbers(samples.begin(), samples.end());
  if (numbers.empty()) numbers.push_back(0);
  // Every stage of a pipeline needs what follows, though all but the first begin a pass muted.
  const ScopeExit mute_again([this, muted = recorder_.muted()] { recorder_.set_muted(muted); });
  recorder_.set_muted(false);
  // Copies, so that backward sees what forward saw, wherever the generator is by then.
  source_.counter = clone(mesh, generator.counter_.to_local());
  source_.samples = Tensor::empty(mesh.device(), {std::ssize(numbers)}, DType::f32);
  emit_map(mesh, "number_samples", formulas::Add{},
           {Tensor::from_values(mesh.device(), {std::ssize(numbers)}, numbers), generator.skipped_,
            write_to(source_.samples)});
  recorder_.set_random_source(&source_);
}

}  // namespace weft
