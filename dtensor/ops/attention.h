#pragma once

#include <map>
#include <memory>
#include <vector>

#include "weft/dtensor/call_site.h"

namespace weft {

/// Rotary position embedding: at position p, elements i and i + D/2 of a head turn by p * frequencies[i].
/// Copies share their tables of angles, which belong to one rank.
class Rope {
 public:
  /// The rotated heads are also multiplied by `magnitude`, as YaRN asks.
  explicit Rope(std::vector<double> frequencies, double magnitude = 1)
      : frequencies_(std::move(frequencies)), magnitude_(magnitude) {}
  /// With frequencies theta^(-2i / head_dim).
  Rope(int64_t head_dim, double theta);

  const std::vector<double>& frequencies() const { return frequencies_; }
  double magnitude() const { return magnitude_; }
  int64_t head_dim() const { return 2 * std::ssize(frequencies_); }
  /// f32 [seq, head_dim], cosines then sines, times the magnitude. Made on first use.
  const Tensor& table(Device& device, int64_t seq) const;

 private:
  std::vector<double> frequencies_;
  double magnitude_ = 1;
  std::shared_ptr<std::map<int64_t, Tensor>> tables_ = std::make_shared<std::map<int64_t, Tensor>>();
};

/// Rotates each head of x, which is [tokens, heads * head_dim]. A token's position is its index mod `seq`, unless
/// `positions` gives it: i32 [tokens] or [batch, seq], with values from 0 up to but not including `seq`.
DTensor rotate(const OpArgument& x, const Rope& rope, int64_t seq, const DTensor& positions = {});

/// A query sees the keys that `causal`, `window`, `first_key`, `end_key` and `positions` all allow. If there are none,
/// its result is zero. The work on keys that aren't seen is skipped, and their values, if finite, change nothing.
struct AttentionSettings {
  int64_t seq = 0;  ///< The number of queries in each sample.
  int64_t head_dim = 0;
  const Rope* rope = nullptr;  ///< Applied to q and k inside the kernel, which saves storing them twice.
  /// A query sees no key after its own. With another `key_seq`, the last query lines up with the last key, so query i
  /// sees the keys up to i + key_seq - seq. Encoders and cross attention turn it off.
  bool causal = true;
  int64_t window = 0;  ///< If positive, a causal query sees only this many keys, its own included.
  /// The caller gives up q and k: nothing reads their values afterwards, not even the backward pass of the op that made
  /// them. Where it saves time, they are then rotated once, in their own memory.
  bool in_place = false;
  double scale = 0;  ///< Multiplies the scores before the softmax. 0 stands for 1 / sqrt(head_dim).
  /// The number of keys in each sample; 0 stands for `seq`. If it differs from `seq`, leave out `rope` and `positions`.
  int64_t key_seq = 0;

  /// Optional: a query sees the keys from `first_key` up to but not including `end_key`, which count from the start of
  /// its sample and are clipped to it. Each is i32 in any layout, with a value for each query ([tokens] or
  /// [batch, seq]) or for each sample ([batch]). For samples that are padded at the end, `end_key` is their lengths.
  DTensor first_key;
  DTensor end_key;
  /// Optional, for packed documents: each token's index in its document, as i32 [tokens] or [batch, seq]. Each 0 starts
  /// a document, from which the values count up by one. A query sees only its own document (all of it, if attention
  /// isn't causal), and `rope` rotates by these positions. Padding that has position 0 throughout costs almost nothing.
  DTensor positions;
};

/// Scaled dot-product attention within each sample. q is [batch * seq, heads * head_dim]; k and v have batch * key_seq
/// rows, and a number of heads that divides q's. Its memory is linear in the number of tokens.
///
/// It splits by sample and by head; KV heads that don't divide among the ranks are replicated. Where an axis splits
/// q's tokens within a sample, as context parallelism does, an all-to-all over it trades tokens for heads, and another
/// gives the result q's tokens again.
DTensor attention(const OpArgument& q, const DTensor& k, const DTensor& v, const AttentionSettings& settings);

}  // namespace weft
