#include "weft/models/host_adapter.h"

#include <algorithm>
#include <cstring>

#include "weft/runtime/error.h"
#include "weft/train/checkpoint/state.h"

namespace weft::detail {

HostAdapter::HostAdapter(const ModelConfig& config, const AdapterConfig& adapter)
    : lora_(adapter.lora), modules_(peft_modules(config, adapter)) {
  for (const PeftModule& module : modules_) {
    std::ranges::move(module.tensors(lora_.rank), std::back_inserter(tensors_));
    for (const PeftModule::Part& part : module.parts)
      terms_[part.path + ".weight"] = {module.a_name(), part.b_name(), module.in};
  }
}

HostAdapter::HostAdapter(const ModelConfig& config, const AdapterConfig& adapter, const StateDict& weights)
    : HostAdapter(config, adapter) {
  StateDict wanted;
  for (const TensorSpec& spec : tensors_) {
    const auto found = weights.find(spec.name);
    check(found != weights.end() && found->second.shape() == spec.shape,
          "export: the adapter has a weight \"{}\" of shape {}, and the model doesn't.", spec.name,
          to_string(spec.shape));
    wanted.insert(*found);
  }
  stream_to_first_rank(wanted, DType::f32, [&](const std::string& name, const Region& part, const std::byte* elements) {
    const Shape& shape = wanted.at(name).shape();
    std::vector<float>& values = values_[name];
    values.resize(product(shape));
    for_each_shared_run(part, whole_region(shape), [&](int64_t from, int64_t to, int64_t count) {
      std::memcpy(values.data() + to, elements + from * sizeof(float), count * sizeof(float));
    });
  });
}

HostAdapter::HostAdapter(const ModelConfig& config, const AdapterConfig& adapter, const TensorStore& weights)
    : HostAdapter(config, adapter) {
  for (const TensorSpec& spec : tensors_) {
    weights.require(spec);
    std::vector<float>& values = values_[spec.name] = std::vector<float>(product(spec.shape));
    weights.read(spec.name, whole_region(spec.shape), std::as_writable_bytes(std::span(values)).data(), DType::f32);
  }
}

void HostAdapter::merge_into(const std::string& name, const Region& region, std::span<float> elements) const {
  const auto found = terms_.find(name);
  if (found == terms_.end()) return;
  const Term& term = found->second;
  const float *a = values(term.a).data() + region[1].begin, *b = values(term.b).data();
  const auto scale = static_cast<float>(lora_.scale());
  const int64_t width = region[1].size();
  // The product is summed on its own, so that a weight is rounded once.
  std::vector<float> sums(width);
  for (int64_t row = region[0].begin; row < region[0].end; ++row) {
    std::ranges::fill(sums, 0.0F);
    for (int64_t k = 0; k < lora_.rank; ++k) {
      const float factor = b[row * lora_.rank + k];
      for (int64_t col = 0; col < width; ++col) sums[col] += factor * a[k * term.in + col];
    }
    float* weights = elements.data() + (row - region[0].begin) * width;
    for (int64_t col = 0; col < width; ++col) weights[col] += scale * sums[col];
  }
}

}  // namespace weft::detail
