#include "tests/programs/run.h"

#include <numeric>

#include "tests/programs/model.h"
#include "tests/programs/random.h"

namespace weft::programs {
namespace {

using TakeStep = std::function<StepResult(const Batch&)>;

LaunchOptions on_the_cpu() {
  return {.device = DeviceKind::cpu, .kernels = {.threads = 1}, .timeout = std::chrono::seconds(30)};
}

Batch make_batch(const Program& program, const Step& step, const DeviceMesh& mesh,
                 const std::vector<std::string>& axes) {
  const auto spread = [&](const std::vector<int32_t>& ids) {
    const Tensor whole = Tensor::from_values(mesh.device(), {step.samples, program.seq}, ids);
    if (axes.empty()) return DTensor::from_local(whole, mesh, std::vector<Placement>(mesh.ndim(), Replicate{}));
    return distribute_tensor(whole, mesh.slice(axes), std::vector<Placement>(axes.size(), program.batch_placement));
  };
  return {spread(step.tokens), spread(step.targets)};
}

Outcome read_weights(const Model& model) {
  Outcome weights;
  for (const auto& [name, parameter] : model.parameters) {
    weights.push_back({"change", name, parameter.master().full_tensor().values()});
  }
  return weights;
}

/// Takes the program's steps with a model that has its memory.
Outcome take_steps(const Program& program, Model& model, const std::vector<std::string>& batch_axes,
                   const TakeStep& train, const TakeStep& evaluate) {
  const Outcome before = read_weights(model);
  Outcome outcome;
  int number = 0;
  for (const Step& step : program.steps) {
    const std::string group = fmt::format("step {}", ++number);
    if (!step.freeze.empty()) model.parameters.at(step.freeze).freeze();
    const Batch batch = make_batch(program, step, model.mesh(), batch_axes);
    if (step.kind == Step::Kind::backward) {
      const LossTerms ignored(model.mesh());
      model.loss(batch).sum.backward();
      for (const auto& [name, parameter] : model.parameters) {
        const DTensor gradient = parameter.grad();
        outcome.push_back(
            {group, "gradient of " + name,
             gradient ? gradient.full_tensor().values() : std::vector<float>(product(parameter.shape()))});
      }
      continue;
    }
    const StepResult result = step.kind == Step::Kind::train ? train(batch) : evaluate(batch);
    outcome.push_back({group, "loss", {static_cast<float>(result.loss)}});
    outcome.push_back(
        {group, "term", {static_cast<float>(result.metrics.contains("term") ? result.metrics["term"] : 0)}});
    outcome.push_back({group, "count", {static_cast<float>(result.count)}, /*exact=*/true});
    outcome.push_back({group, "grad_norm", {static_cast<float>(result.grad_norm)}});
    outcome.push_back({group, "updated", {result.updated ? 1.0F : 0.0F}, /*exact=*/true});
  }

  Outcome changes = read_weights(model);
  for (size_t i = 0; i < changes.size(); ++i) {
    for (size_t j = 0; j < changes[i].values.size(); ++j) changes[i].values[j] -= before[i].values[j];
  }
  outcome.insert(outcome.end(), changes.begin(), changes.end());
  return outcome;
}

Outcome run_recorded(const Program& program, const DeviceMesh& mesh) {
  Model model(program, mesh, Parallelism::all);
  Trainer trainer(
      model.root(), mesh, program.rule, [&](const Batch& batch) { return model.loss(batch); }, program.options);
  return take_steps(
      program, model, program.batch_axes, [&](const Batch& batch) { return trainer.step(batch); },
      [&](const Batch& batch) { return trainer.evaluate(batch); });
}

StepResult result_of(const Loss& loss, const LossTerms& terms) {
  const double sum = loss.sum.item(), count = loss.count.item();
  const auto metrics = std::make_shared<Metrics::Values>();
  for (const LossTerm& term : terms.all()) (*metrics)[term.name] += term.value.mean().item();
  return {.loss = count > 0 ? sum / count : 0, .count = static_cast<int64_t>(count), .metrics = Metrics(metrics)};
}

void nudge_weights(const Model& model, float nudge) {
  Random random(0);
  for (const auto& [name, parameter] : model.parameters) {
    std::vector<float> values = parameter.master().full_tensor().values();
    for (float& value : values) value *= 1 + nudge * static_cast<float>(random.between(-100, 100)) / 100;
    parameter.assign(values);
  }
}

Outcome run_eager(const Program& program, const DeviceMesh& mesh, Parallelism parallelism, float nudge = 0) {
  Model model(program, mesh, parallelism);
  materialize(model.root(), mesh, {.dtype = program.options.dtype, .seed = program.options.seed});
  if (nudge > 0) nudge_weights(model, nudge);
  Optimizer optimizer(model.root(), program.rule, program.options.optimizer);
  Generator generator(mesh, program.options.seed);

  const auto train = [&](const Batch& batch) {
    for (const auto& [name, parameter] : model.parameters) parameter.zero_grad();
    // A Trainer numbers the samples for dropout, so this loop must too if it is to draw the same masks.
    std::vector<int64_t> samples(batch.tokens.shape()[0]);
    std::iota(samples.begin(), samples.end(), 0);
    const TrainingMode training(generator, samples);
    const LossTerms terms(mesh);
    const Loss loss = model.loss(batch);
    StepResult result = result_of(loss, terms);
    DTensor total = loss.sum;
    for (const LossTerm& term : terms.all()) total = total + term.value.mean() * term.weight.value_or(0) * loss.count;
    total.backward();
    optimizer.step(loss.count);
    const auto report = optimizer.report();
    result.grad_norm = report.grad_norm;
    result.updated = report.updated;
    if (report.updated) generator.advance();
    return result;
  };
  return take_steps(program, model, parallelism == Parallelism::none ? std::vector<std::string>() : program.batch_axes,
                    train, [&](const Batch& batch) {
                      const LossTerms terms(mesh);
                      return result_of(model.loss(batch), terms);
                    });
}

/// Says in an error which of the runs it came from.
Outcome labelled(std::string_view label, const std::function<Outcome()>& run) try {
  return run();
} catch (const Error& error) {
  fail("{}: {}", label, error.what());
}

}  // namespace

Outcome run_on_one_device(const Program& program, float nudge) {
  Outcome outcome;
  launch({{"one", 1}}, on_the_cpu(), [&](const DeviceMesh& mesh) {
    outcome = labelled("one device", [&] { return run_eager(program, mesh, Parallelism::none, nudge); });
  });
  return outcome;
}

void run_on_mesh(const Program& program, const std::function<void(int, RankOutcomes)>& report) {
  std::vector<std::weak_ptr<Device>> devices(rank_count(program.mesh));
  launch(program.mesh, on_the_cpu(), [&](const DeviceMesh& mesh) {
    devices[mesh.rank()] = mesh.device().weak_from_this();
    report(mesh.rank(), {labelled("recorded", [&] { return run_recorded(program, mesh); }),
                         labelled("eager", [&] { return run_eager(program, mesh, Parallelism::all_but_stages); })});
  });
  // Every buffer keeps its device alive.
  check(std::ranges::all_of(devices, &std::weak_ptr<Device>::expired), "a tensor has leaked.");
}

}  // namespace weft::programs
