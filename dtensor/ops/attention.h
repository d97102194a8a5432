#pragma once

#include <map>
#include <memory>
#include <vector>

#include "weft/dtensor/dtensor.h"

namespace weft {

/// Rotary position embedding: at position p, elements i and i + D/2 of a head turn by p * frequencies[i].
/// Copies share their tables of angles, which belong to one rank.
class Rope {
 public:
  explicit Rope(std::vector<double> frequencies) : frequencies_(std::move(frequencies)) {}
  /// With frequencies theta^(-2i / head_dim).
  Rope(int64_t head_dim, double theta);

  const std::vector<double>& frequencies() const { return frequencies_; }
  int64_t head_dim() const { return 2 * std::ssize(frequencies_); }
  /// f32 [seq, head_dim], cosines then sines. Made on first use.
  const Tensor& table(Device& device, int64_t seq) const;

 private:
  std::vector<double> frequencies_;
  std::shared_ptr<std::map<int64_t, Tensor>> tables_ = std::make_shared<std::map<int64_t, Tensor>>();
};

/// Rotates each head of x, which is [tokens, heads * head_dim]; a token's position is its index mod `seq`.
DTensor rotate(const DTensor& x, const Rope& rope, int64_t seq);

struct AttentionSettings {
  int64_t seq = 0;
  int64_t head_dim = 0;
  const Rope* rope = nullptr;  ///< Applied to q and k inside the kernel, which saves storing them twice.
  bool causal = true;
  int64_t window = 0;  ///< If positive, a causal query sees only this many keys, its own included.
  /// The caller gives up q and k: nothing reads their values afterwards, not even the backward pass of the op that made
  /// them. Where it saves time, they are then rotated once, in their own memory.
  bool in_place = false;
};

/// Scaled dot-product attention within each sequence. q is [tokens, heads * head_dim]; k and v have a number of heads
/// that divides q's. It splits by sequence and by head; KV heads that don't divide among the ranks are replicated.
DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v, const AttentionSettings& settings);

}  // namespace weft
