#pragma once

#include <map>
#include <string>
#include <vector>

#include "weft/analysis/choices.h"
#include "weft/analysis/sketch.h"
#include "weft/dtensor/op.h"
#include "weft/train/trainer.h"

namespace weft::detail {

/// A tensor in a step, as the same code names it on any mesh.
struct Site {
  std::string tensor;  ///< Such as "output 0" or "the gradient of input 1".
  std::string op;      ///< Empty for what belongs to no op.
  std::string path;    ///< Of the module or the parameter.
  std::source_location source;
  Shape shape;
  DType dtype = DType::f32;
  std::string id;      ///< Tells it from the other sites of a micro-batch.
  std::string family;  ///< The same for the gradients of one call of an op, or of one module's parameters; else empty.
};

/// One rank's part of the tensor at a Site. Plain bytes, so that it can be sent.
struct Reading {
  size_t key = 0;   ///< The same on every mesh and rank.
  int replica = 0;  ///< The lowest of the ranks whose parts add up to a whole.
  CountSketch sketch;
  char layout[128] = {};
};

/// Runs one step, with every op's outputs, the gradients that it gives its inputs, and the step's results sketched.
class Probe final : public OpObserver {
 public:
  /// A step on one device can settle its near ties as those of a `leader` were settled.
  Probe(Trainer& trainer, const Batch& batch, const Choices* leader = nullptr);

  /// In the order that the step made them.
  const std::vector<Reading>& readings() const { return readings_; }
  /// One for each reading.
  const std::vector<Site>& sites() const { return sites_; }
  const Choices& choices() const { return choices_; }
  /// The share of a tensor's norm that rounding explains, in the types that the step has used.
  double rounding() const;

 private:
  void observe(const OpCall& op, std::vector<Edge>& inputs) override;
  bool reads_outputs() const override { return true; }
  /// An edge that leads to `edge`, and shows what one op adds to its gradient.
  Edge tap(const Edge& edge, const Site& site, const Layout& layout);
  void emit_choice(const Site& site, const OpCall& op);
  /// That of the site's next reading.
  size_t key_of(const Site& site);
  std::vector<Range> ranges_of(const Site& site, const Layout& layout) const;
  void emit_reading(const Site& site, const Tensor& local, const Layout& layout);
  void add_reading(Site site, const CountSketch& sketch, const Layout& layout);

  DeviceMesh mesh_;
  const Choices* leader_;
  Choices choices_;
  /// By a site and its scores. A choice that is recomputed in the backward pass finds its first key here.
  std::map<std::pair<std::string, decltype(CountSketch::sums)>, size_t> choice_keys_;
  uint64_t forward_pass_ = 0;
  std::map<std::string, size_t> outputs_so_far_;  ///< In this forward pass, by op.
  std::map<std::string, int> times_read_;         ///< A site is read once in each micro-batch.
  std::vector<Reading> readings_;
  std::vector<Site> sites_;
};

}  // namespace weft::detail
