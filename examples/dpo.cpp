// Preference tuning of the built-in Llama against a frozen copy, with an optimizer of our own. The model learns to
// prefer answers made of low ids to answers made of high ones.
//
//     dpo [dp=2,tp=2]

#include "dpo.h"

#include <cstdio>
#include <random>

namespace {

constexpr int kVocabulary = 16, kSamples = 8, kSeq = 6, kPrompt = 2, kSteps = 20;

weft::Batch draw_batch(const weft::DeviceMesh& dp, std::mt19937& random) {
  std::vector<int32_t> chosen, rejected, chosen_targets, rejected_targets;
  for (int i = 0; i < kSamples * kSeq; ++i) {
    const int32_t low = random() % (kVocabulary / 2), high = low + kVocabulary / 2;
    chosen.push_back(low);
    rejected.push_back(i % kSeq < kPrompt ? low : high);
  }
  for (int i = 1; i <= kSamples * kSeq; ++i) {
    chosen_targets.push_back(i % kSeq < kPrompt ? weft::kIgnoredTarget : chosen[i]);
    rejected_targets.push_back(i % kSeq < kPrompt ? weft::kIgnoredTarget : rejected[i]);
  }
  return weft::global_batch(dp, {{"chosen", {kSeq}, chosen},
                                 {"chosen_targets", {kSeq}, chosen_targets},
                                 {"rejected", {kSeq}, rejected},
                                 {"rejected_targets", {kSeq}, rejected_targets}});
}

void train(const weft::DeviceMesh& mesh) {
  const weft::LlamaConfig config{.vocab_size = kVocabulary,
                                 .hidden_size = 32,
                                 .intermediate_size = 64,
                                 .layers = 2,
                                 .heads = 4,
                                 .kv_heads = 2,
                                 .head_dim = 8};
  // Fresh weights follow from the seed and their names, so the two start alike. Real ones would come from load_state.
  weft::Llama policy(config), reference(config);
  reference.freeze();
  for (weft::Llama* model : {&policy, &reference}) weft::parallelize_llama(*model, mesh);
  weft::materialize(reference, mesh);
  weft::Trainer trainer(policy, mesh, example::Lion{.lr = 2e-3}, [&](const weft::Batch& batch) {
    return example::dpo_loss(policy, reference, batch, /*beta=*/0.5F);
  });

  std::mt19937 random(0);
  weft::StepResult result;
  for (int step = 1; step <= kSteps; ++step) {
    result = trainer.step(draw_batch(weft::data_mesh(mesh), random));
    if (mesh.rank() == 0 && step % 5 == 0)
      fmt::print("step {:2}  loss {:.3f}  margin {:.2f}  accuracy {:.2f}\n", step, result.loss,
                 result.metrics["margin"], result.metrics["accuracy"]);
  }
  weft::check(result.loss < 0.3, "the loss should have fallen from 0.69 to under 0.3, but is {}.", result.loss);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "dp=2,tp=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
