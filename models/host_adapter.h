#pragma once

#include <map>
#include <span>

#include "weft/models/peft_module.h"

namespace weft::detail {

/// A whole adapter in host memory, in f32, to be written out or merged into weights as they pass.
class HostAdapter {
 public:
  /// Every rank calls this, and only rank 0 gets the values.
  HostAdapter(const ModelConfig& config, const AdapterConfig& adapter, const StateDict& weights);
  HostAdapter(const ModelConfig& config, const AdapterConfig& adapter, const TensorStore& weights);

  const std::vector<PeftModule>& modules() const { return modules_; }
  /// The row-major values of one of a module's `tensors`.
  const std::vector<float>& values(const std::string& name) const { return values_.at(name); }

  /// Adds the adapter's term to `elements`, which are a region of the model's parameter `name`. Does nothing to a
  /// parameter that has no adapter.
  void merge_into(const std::string& name, const Region& region, std::span<float> elements) const;

 private:
  struct Term {
    std::string a;
    std::string b;
    int64_t in;
  };

  HostAdapter(const ModelConfig& config, const AdapterConfig& adapter);

  LoraOptions lora_;
  std::vector<PeftModule> modules_;
  std::vector<TensorSpec> tensors_;
  std::map<std::string, Term> terms_;  ///< By the name of the weight that they add to.
  std::map<std::string, std::vector<float>> values_;
};

}  // namespace weft::detail
