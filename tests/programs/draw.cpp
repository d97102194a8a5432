// Draws a program's mesh, options and steps.

#include "tests/programs/draw.h"

#include <algorithm>

namespace weft::programs {
namespace {

/// One seed in so many runs on processes, which are slow to start.
constexpr uint64_t kProcessPeriod = 50;

/// AsyncTp::automatic acts from this many rows a rank.
constexpr int64_t kTallRows = 128;

void draw_mesh(Builder& b, int most_ranks) {
  MeshShape& mesh = b.program.mesh;
  do {
    mesh.clear();
    for (const char* name :
         b.random.some_of<const char*>({"a", "b", "c", "d"}, b.random.one_of({1, 2, 2, 2, 3, 3, 4}))) {
      mesh.push_back({name, b.random.one_of({1, 2, 2, 2, 2, 3, 3})});
    }
  } while (rank_count(mesh) > most_ranks || (b.program.on_processes && rank_count(mesh) == 1));

  if (mesh.size() > 1 && b.random.chance(0.35)) {
    MeshAxis& axis = mesh[b.random.between(0, std::ssize(mesh) - 1)];
    axis.name = b.pipeline_axis = "pp";
    b.stages = axis.size;
  }
  for (const MeshAxis& axis : mesh) {
    if (axis.name != b.pipeline_axis) b.axes.push_back(axis.name);
  }
  for (const std::string& axis : b.random.shuffled(b.axes)) {
    if (b.random.chance(b.program.on_processes ? 0.75 : 0.6)) b.program.batch_axes.push_back(axis);
  }
  if (b.random.chance(0.15)) b.program.batch_placement = Shard{0};
}

void draw_options(Builder& b, bool tall) {
  Random& random = b.random;
  TrainerOptions& options = b.program.options;
  if (random.chance(0.12)) options.dtype = DType::bf16;
  if (random.chance(0.5)) options.seed = random.between(1, 1000);
  if (random.chance(0.4)) options.micro_batch = tall ? random.one_of({8, 16}) : random.between(1, 3);
  if (random.chance(0.3)) options.reduce_every_micro_batch = false;
  if (random.chance(tall ? 0.2 : 0.55)) options.async_tp = random.chance(0.8) ? AsyncTp::always : AsyncTp::never;
  if (random.chance(0.55)) options.fuse = random.chance(0.85);
  if (random.chance(0.5)) options.poison_memory = true;
  if (random.chance(0.4)) options.optimizer.clip = random.one_of({0.25, 4.0});
  if (random.chance(0.3)) b.program.rule.momentum = 0.5;
  if (random.chance(0.2)) b.program.rule.weight_decay = 0.1;
}

/// A group must match a parameter that trains, so it is drawn after the model.
void draw_group(Builder& b) {
  const auto trained = std::ranges::find(b.parameters, false, &DrawnParameter::may_freeze);
  b.program.options.optimizer.groups = {{trained->name, 0.5, b.random.one_of<std::optional<double>>({{}, 0.05})}};
}

Step draw_step(Builder& b, Step::Kind kind, int64_t samples) {
  Step step{kind, samples};
  // A batch in which nothing counts must change nothing. A loss that couples samples may divide by its count.
  const double ignored = b.random.chance(0.03) && !b.couples_samples ? 1 : b.random.one_of({0.0, 0.3});
  for (int64_t i = 0; i < samples * b.program.seq; ++i) {
    step.tokens.push_back(b.random.between(0, b.vocabulary - 1));
    const bool counts = !b.random.chance(ignored) || (i == 0 && ignored < 1);
    step.targets.push_back(counts ? b.random.between(0, b.vocabulary - 1) : kIgnoredTarget);
  }
  if (const DrawnParameter parameter = b.random.one_of(b.parameters); parameter.may_freeze && b.random.chance(0.04)) {
    step.freeze = parameter.name;
  }
  return step;
}

void draw_steps(Builder& b, bool tall) {
  using enum Step::Kind;
  std::vector<Step::Kind> kinds{train, train, evaluate};
  if (b.random.chance(0.2)) kinds.push_back(train);
  // A model that is split into stages runs only inside a Trainer.
  if (b.stages == 1 && b.random.chance(0.2)) kinds.insert(kinds.end(), 2, backward);

  const int64_t fewest = tall ? kTallRows * (rank_count(b.program.mesh) / b.stages) / b.program.seq : 1;
  const auto draw_samples = [&] { return fewest + b.random.between(0, tall ? 2 : 8); };
  const int64_t usual = draw_samples();
  for (const Step::Kind kind : b.random.shuffled(kinds)) {
    b.program.steps.push_back(draw_step(b, kind, b.random.chance(0.15) ? draw_samples() : usual));
  }
}

}  // namespace

Program draw_program(uint64_t seed) {
  Builder b(seed);
  Program& program = b.program;
  program.on_processes = seed % kProcessPeriod == 0;
  b.plain = seed % 3 == 0;
  const bool tall = b.random.chance(program.on_processes ? 0.75 : 0.02);
  draw_mesh(b, tall || program.on_processes ? 4 : b.random.one_of({4, 8, 12}));
  program.rule = {.lr = 0.1};
  const bool all_defaults = b.random.chance(0.25);
  if (!all_defaults) draw_options(b, tall);

  program.seq = tall ? 16 : b.random.between(1, 5);
  b.vocabulary = tall ? 11 : b.random.one_of({2, 7, 16, 16, 67, 120});
  b.usual_width = b.random.one_of({4, 6, 8, 8, 16});
  b.redistribution_rate = b.random.one_of({0.0, 0.0, 0.05, 0.25});
  b.couples_samples = b.random.chance(tall ? 0.5 : 0.25);
  // Without a size, a pipeline chooses its own micro-batches. This one is larger than any batch.
  if (b.couples_samples && (program.options.micro_batch > 0 || b.stages > 1)) program.options.micro_batch = 1000;

  draw_model(b);
  if (!all_defaults && b.random.chance(0.2)) draw_group(b);
  draw_plan(b);
  draw_steps(b, tall);
  return std::move(program);
}

}  // namespace weft::programs
