#pragma once

#include "weft/train/update_rule.h"

// The built-in rules. Each updates a whole run of parameters in one kernel.

namespace weft {

struct AdamW {
  static constexpr const char* kOwnCounter = "bias_corrections";

  std::vector<std::string> state_names() const;
  std::string settings() const;
  void update(GroupUpdate& group) const;

  double lr = 3e-4;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
};

struct Sgd {
  static constexpr const char* kOwnCounter = "";

  std::vector<std::string> state_names() const;
  std::string settings() const;
  void update(GroupUpdate& group) const;

  double lr = 1e-2;
  double momentum = 0;
  double weight_decay = 0;  ///< Added to the gradient.
};

}  // namespace weft
