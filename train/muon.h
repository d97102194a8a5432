#pragma once

#include "weft/train/update_rule.h"

namespace weft {

/// torch.optim.Muon: a step along the momentum of a matrix, once that has been made nearly orthogonal. It takes only
/// matrices, so give it to a ParameterGroup and leave embeddings, the head and vectors to another rule.
///
/// The momentum is sharded as the weights are. Each matrix is orthogonalised whole, by one of the ranks that hold it,
/// in the compute type.
struct Muon {
  static constexpr const char* kOwnCounter = "";

  /// What the learning rate is multiplied by. PyTorch calls this `adjust_lr_fn`.
  enum class Scale {
    match_rms_adamw,  ///< 0.2 sqrt(max(rows, columns)), with which AdamW's rate and decay suit Muon too.
    original,         ///< sqrt(max(1, rows / columns))
  };

  std::vector<std::string> state_names() const;
  std::string settings() const;
  void update(GroupUpdate& group) const;

  double lr = 1e-3;
  double momentum = 0.95;
  bool nesterov = true;
  int steps = 5;          ///< Of the Newton-Schulz iteration.
  double epsilon = 1e-7;  ///< The least norm that a matrix is divided by.
  double weight_decay = 0.1;
  Scale scale = Scale::match_rms_adamw;
  /// Each list names parameters whose rows together count as one matrix, like the parts of a fused QKV projection.
  std::vector<std::vector<std::string>> joined;
};

}  // namespace weft
