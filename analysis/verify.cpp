#include "weft/analysis/verify.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "weft/analysis/probe.h"
#include "weft/analysis/report.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/train/micro_batches.h"

namespace weft {

using namespace detail;

namespace {

/// Rounding errors build up little by little along a deep model, whereas a mistake is a jump. So the tolerance stays
/// this many times the largest error so far, up to as many times its first value.
constexpr double kGrowth = 5;
/// A gradient that cancels to nothing, as a key's bias does, is rounding error on the scale of its family's others.
constexpr double kShareOfFamily = 0.05;
/// What follows from such a gradient is only noise: f32's rounding, on the scale of the step's largest gradient.
constexpr double kNoise = 1e-6;

/// A step's samples in the order that its micro-batches take them, in host memory.
class Samples {
 public:
  Samples() = default;
  Samples(Trainer& trainer, const Batch& given) {
    const Batch batch = by_sample(given);
    batch.for_each([&](std::string_view name, const DTensor& tensor) {
      tensors_[std::string(name)] = {tensor.shape(), tensor.dtype()};
    });
    const std::vector<int64_t> sizes = trainer.micro_batches(batch);
    reordered_ = sizes.size() > 1 && batch.first().layout().sharded() != 0;
    int64_t next = 0;
    for (const int64_t size : sizes) {
      const Batch part = batch_like(batch, size);
      next = copy_samples(batch, next, part);
      for (auto& [name, tensor] : tensors_) tensor.append(part[name].full_tensor());
      micro_batch_ = std::max(micro_batch_, size);
    }
  }

  int64_t micro_batch() const { return micro_batch_; }
  /// Dropout draws by a sample's place in the batch, so it can be compared only if none has moved.
  void prepare(Trainer& trainer) const {
    if (reordered_) trainer.set_dropout(false);
  }
  Batch on(const DeviceMesh& mesh) const {
    Batch batch;
    for (const auto& [name, tensor] : tensors_) batch.set(name, tensor.on(mesh));
    return batch;
  }

 private:
  struct HostTensor {
    Shape shape;
    DType dtype = DType::i32;
    std::vector<std::byte> bytes;

    void append(const Tensor& part) {
      const size_t size = part.size() * size_of(dtype);
      bytes.resize(bytes.size() + size);
      part.device().download(bytes.data() + bytes.size() - size, part.data(), size);
    }

    DTensor on(const DeviceMesh& mesh) const {
      const Tensor local = Tensor::zeros(mesh.device(), shape, dtype);
      mesh.device().upload(local.data(), bytes.data(), bytes.size());
      return {local, mesh, shape, Layout::replicated(shape.size())};
    }
  };

  std::map<std::string, HostTensor> tensors_;
  int64_t micro_batch_ = 0;
  bool reordered_ = false;
};

/// By key, the whole tensor as each set of replicas has it.
using Wholes = std::unordered_map<size_t, std::map<int, Reading>>;

Wholes collect_wholes(const DeviceMesh& mesh, const std::vector<Reading>& own) {
  Wholes wholes;
  gather_bytes(mesh, {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Reading)},
               [&](const std::string& bytes) {
                 for (size_t offset = 0; offset < bytes.size(); offset += sizeof(Reading)) {
                   Reading part;
                   std::memcpy(&part, bytes.data() + offset, sizeof part);
                   const auto [whole, is_new] = wholes[part.key].try_emplace(part.replica, part);
                   if (!is_new) whole->second.sketch += part.sketch;
                 }
               });
  return wholes;
}

/// The same axes, each of size 1, on this rank's device.
DeviceMesh alone(const DeviceMesh& mesh) {
  MeshShape shape = mesh.shape();
  for (MeshAxis& axis : shape) axis.size = 1;
  return {shape,
          {.device = mesh.device().shared_from_this(),
           .kernels = {std::make_shared<DeviceMesh>(mesh), &mesh.kernels()},
           .world = make_solo_communicator(mesh.device())}};
}

Verdict compare(const Wholes& wholes, const Probe& reference, std::optional<double> tolerance) {
  const std::vector<Site>& sites = reference.sites();
  const double rounding = reference.rounding();
  Verdict verdict{.tolerance = tolerance.value_or(rounding), .worst = {.error = -1}};

  std::map<std::string, double> family_norms;
  for (size_t i = 0; i < sites.size(); ++i) {
    const double norm = std::sqrt(reference.readings()[i].sketch.squares);
    check(std::isfinite(norm),
          "verify: on one device, {} of {} \"{}\" is not finite, so there is nothing to compare with.", sites[i].tensor,
          sites[i].op.empty() ? "the parameter" : sites[i].op + " in", sites[i].path);
    if (!sites[i].family.empty()) family_norms[sites[i].family] = std::max(family_norms[sites[i].family], norm);
  }
  double least_gradient = 0;
  for (const auto& [family, norm] : family_norms) least_gradient = std::max(least_gradient, norm * kNoise / rounding);

  for (size_t i = 0; i < sites.size() && verdict.agrees(); ++i) {
    const auto& [key, only_replica, expected, no_layout] = reference.readings()[i];
    const auto replicas = wholes.find(key);
    if (replicas == wholes.end()) continue;
    ++verdict.compared;
    const Site& site = sites[i];
    const double floor = site.family.empty() ? 0 : std::max(kShareOfFamily * family_norms[site.family], least_gradient);
    const double norm = std::max(std::sqrt(expected.squares), floor);
    for (const auto& [replica, whole] : replicas->second) {
      const double distance = whole.sketch.distance_to(expected);
      const double error = distance == 0 ? 0 : std::isnan(distance) ? INFINITY : distance / norm;
      if (error <= verdict.worst.error) continue;
      verdict.worst = {.tensor = site.tensor,
                       .op = site.op,
                       .path = site.path,
                       .source = to_string(site.source),
                       .shape = to_string(site.shape),
                       .layout = whole.layout,
                       .error = error};
    }
    if (!tolerance && verdict.agrees())
      verdict.tolerance = std::clamp(kGrowth * verdict.worst.error, rounding, kGrowth * rounding);
  }
  return verdict;
}

/// Rank 0's verdict, on every rank.
Verdict share(const DeviceMesh& mesh, Verdict verdict) {
  auto& [tensor, op, path, source, shape, layout, error] = verdict.worst;
  std::string compared = std::to_string(verdict.compared), tolerance = fmt::format("{}", verdict.tolerance);
  std::string distance = fmt::format("{}", error), text;
  const auto fields = {&tensor, &op, &path, &source, &shape, &layout, &compared, &tolerance, &distance};
  for (const std::string* field : fields) text += *field + '\0';
  std::istringstream first(all_gather_text(mesh, mesh.rank() == 0 ? text : "", "the verdict")[0]);
  for (std::string* field : fields) std::getline(first, *field, '\0');
  verdict.compared = std::stoull(compared);
  verdict.tolerance = std::strtod(tolerance.c_str(), nullptr);
  error = std::strtod(distance.c_str(), nullptr);
  return verdict;
}

/// Tensors can be compared only between equal micro-batches. If a pipeline chose them, they must not change the loss.
void set_micro_batch_like_the_mesh(Trainer& trainer, const Samples& samples, const DeviceMesh& one) {
  const Batch batch = samples.on(one);
  const int64_t all = batch.samples();
  const bool unasked = samples.micro_batch() < all && trainer.micro_batch() == 0;
  const double whole = unasked ? trainer.evaluate(batch).loss : 0;
  trainer.set_micro_batch(samples.micro_batch());
  const double in_parts = unasked ? trainer.evaluate(batch).loss : 0;
  constexpr double kMostRounding = 5e-3;
  check(!(std::abs(in_parts - whole) > kMostRounding * std::abs(whole)),
        "verify: the loss is {} on the whole batch, but {} on the pipeline's micro-batches of {} samples. If it needs "
        "all the samples at once, set micro_batch to {}.",
        whole, in_parts, samples.micro_batch(), all);
}

Verdict verify_rank(const DeviceMesh& mesh, const Workload& workload, std::optional<double> tolerance) {
  Samples samples;
  Wholes wholes;
  Choices choices;
  run_workload(workload, mesh, [&](Trainer& trainer, const Batch& batch) {
    samples = Samples(trainer, batch);
    samples.prepare(trainer);
    const Probe probe(trainer, batch);
    wholes = collect_wholes(mesh, probe.readings());
    choices = probe.choices().gathered(mesh);
  });
  Verdict verdict;
  if (mesh.rank() == 0) {
    const DeviceMesh one = alone(mesh);
    run_workload(workload, one, [&](Trainer& trainer, const Batch& /*own*/) {
      set_micro_batch_like_the_mesh(trainer, samples, one);
      samples.prepare(trainer);
      verdict = compare(wholes, Probe(trainer, samples.on(one), &choices), tolerance);
    });
  }
  return share(mesh, verdict);
}

}  // namespace

Verdict verify_step(const MeshShape& mesh, const Workload& workload, const VerifyOptions& options) {
  check(options.tolerance.value_or(0) >= 0, "verify: the tolerance can't be {}.", options.tolerance.value_or(0));
  std::optional<Verdict> result;
  std::mutex mutex;
  launch(mesh, options.launch, [&](const DeviceMesh& ranks) {
    Verdict verdict = verify_rank(ranks, workload, options.tolerance);
    verdict.reports = ranks.rank() == 0;
    const std::lock_guard lock(mutex);
    if (!result || verdict.reports) result = verdict;
  });
  return *result;
}

std::string to_string(const Verdict& verdict) {
  const auto& [tensor, op, path, source, shape, layout, error] = verdict.worst;
  std::string name = tensor;
  if (!op.empty()) name += " of " + op;
  if (!path.empty()) name += fmt::format(R"( {} "{}")", op.empty() ? "of" : "in", path);
  if (verdict.agrees()) {
    return fmt::format(
        "The mesh agrees with one device on {} tensors, to within {:.1e} of their norms ({:.1e} is allowed).\n"
        "The furthest is {}.\n",
        verdict.compared, error, verdict.tolerance, name);
  }
  std::string text = fmt::format("The mesh differs from one device, first at {}.\n", name);
  text += fmt::format("  difference  {:.1e} of its norm ({:.1e} is allowed)\n", error, verdict.tolerance);
  text += fmt::format("  tensor      {} with {}\n", shape, layout);
  if (!source.empty()) text += fmt::format("  called at   {}\n", source);
  text += fmt::format("The {} tensors before it agree.", verdict.compared - 1);
  return text + (op.empty() ? "\n" : fmt::format(" Check {}'s signature against what its kernels do.\n", op));
}

}  // namespace weft
