// What GPT-2, dropout and block recompute cost, against a Llama. The models take their steps in turn,
// so that a busy machine slows them alike.

#include <algorithm>

#include "encoder.h"
#include "gpt2/changes.h"
#include "mesh_benchmark.h"

namespace weft::bench {
namespace {

struct ModelSettings {
  std::string model = "small";
  int64_t batch = 8, seq = 256, steps = 10;
  bool f32 = false;
};

struct Contestant {
  template <class Model, class ModelLoss>
  Contestant(Model& model, const DeviceMesh& mesh, DType dtype, ModelLoss loss)
      : trainer(model, mesh, AdamW{}, [&model, loss](const Batch& batch) { return loss(model, batch); },
                {.dtype = dtype}) {}

  /// Of this rank's matrix products in a step.
  double flops(const Batch& batch) {
    double total = 0;
    for (const Trainer::Segment& segment : trainer.segments(batch)) {
      for (const Instruction& instruction : segment.executable->program()) total += instruction.action.flops;
    }
    return total;
  }

  double median_seconds() {
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
  }

  Trainer trainer;
  std::vector<double> seconds;
};

Measurement compare_models(const DeviceMesh& mesh, const ModelSettings& settings, int64_t steps) {
  check(mesh.ndim() == 2 && mesh.has_axis("dp") && mesh.has_axis("tp"),
        "--mesh needs the axes dp and tp, as in dp=2,tp=1.");
  const LlamaConfig c = open_llama(settings.model).config;
  Llama llama(c), recomputed(c);
  parallelize_llama(llama, mesh);
  parallelize_llama(recomputed, mesh, {.recompute = Recompute::block});
  const int64_t width = c.heads * c.head_dim;
  const Gpt2Config like{c.vocab_size, settings.seq, width, 4 * width, c.layers, c.heads};
  Gpt2 plain(like), noisy(like);
  gpt2::add_dropout(noisy, 0.1F);
  for (Gpt2* model : {&plain, &noisy}) parallelize_model(*model, mesh);
  const example::Sizes sizes{c.vocab_size, settings.seq, c.heads, c.head_dim, c.layers};
  example::Encoder encoder(sizes, /*classes=*/2);
  example::parallelize(encoder, "blocks.*", sizes, mesh);

  const DType dtype = settings.f32 ? DType::f32 : DType::bf16;
  const auto llama_loss = [](const Llama& model, const Batch& b) { return model.loss(b.tokens, b.targets); };
  const auto gpt2_loss = [](const Gpt2& model, const Batch& b) { return model.loss(b); };
  Contestant all[] = {{llama, mesh, dtype, llama_loss},
                      {recomputed, mesh, dtype, llama_loss},
                      {plain, mesh, dtype, gpt2_loss},
                      {noisy, mesh, dtype, gpt2_loss},
                      {encoder, mesh, dtype, std::mem_fn(&example::Encoder::loss)}};

  Batch batch = random_batch(mesh["dp"], settings.batch, settings.seq, c.vocab_size);
  // The mask is read, but hides no key, so that every product that is counted is done.
  const std::vector<int32_t> lengths(batch.samples(), static_cast<int32_t>(settings.seq)), labels(lengths.size(), 1);
  batch.others = global_batch(mesh["dp"], {{"length", {}, lengths}, {"label", {}, labels}}).others;
  batch.set("ids", batch.tokens);
  for (int64_t step = 0; step <= steps; ++step) {
    for (Contestant& one : all) {
      const double seconds =
          time_together(mesh, [&] { check(one.trainer.step(batch).updated, "a step skipped its update."); });
      if (step > 0) one.seconds.push_back(seconds);
    }
  }
  const auto rate = [&](Contestant& one) { return one.flops(batch) / one.median_seconds(); };
  return {all[0].median_seconds(),
          {{"llama_GFLOP/s/rank", rate(all[0]) / 1e9},
           {"recompute_extra_%", 100 * (all[1].median_seconds() / all[0].median_seconds() - 1)},
           {"gpt2_of_llama_%", 100 * rate(all[2]) / rate(all[0])},
           {"with_dropout_%", 100 * rate(all[3]) / rate(all[0])},
           {"encoder_of_llama_%", 100 * rate(all[4]) / rate(all[0])}}};
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  using namespace weft::bench;
  ModelSettings settings;
  const auto cases = [&](const weft::DeviceMesh& mesh) {
    return std::vector<Case>{
        {"models", [=, &settings](int64_t steps) { return compare_models(mesh, settings, steps); }, settings.steps}};
  };
  return run_suite(
      argc, argv,
      {.description = "Compares the FLOP/s of GPT-2 and an encoder, and block recompute's time, with a Llama's.",
       .options = {{"--model", &settings.model, "The Llama; the others take its vocabulary, heads and depth"},
                   {"--batch", &settings.batch, "Sequences in the global batch"},
                   {"--seq", &settings.seq, "Tokens in a sequence"},
                   {"--steps", &settings.steps, "Timed steps of each model"},
                   {"--f32", &settings.f32, "In place of bf16"}},
       .cases = cases,
       .context = [&] { return std::map<std::string, std::string>{{"model", settings.model}}; }});
}
