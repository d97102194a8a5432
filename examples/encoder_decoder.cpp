// An encoder-decoder that learns to copy the start of its source. In a pipeline, the encoder's output crosses the cuts
// beside the decoder's own state, and the embedding table serves several stages.
//
//     encoder_decoder [pp=2,dp=2]

#include "encoder_decoder.h"

#include <cstdio>
#include <random>

namespace {

constexpr int kSamples = 16, kSourceSeq = 5, kSeq = 3, kSteps = 80;

weft::Batch draw_batch(const weft::DeviceMesh& dp, std::mt19937& random) {
  std::vector<int32_t> source(kSamples * kSourceSeq), lengths(kSamples);
  std::vector<int32_t> tokens(kSamples * kSeq), targets(kSamples * kSeq, weft::kIgnoredTarget);
  for (int sample = 0; sample < kSamples; ++sample) {
    lengths[sample] = 2 + random() % (kSourceSeq - 1);
    for (int i = 0; i < lengths[sample]; ++i) {
      const int32_t id = source[sample * kSourceSeq + i] = 1 + random() % 7;
      if (i < kSeq) targets[sample * kSeq + i] = id;
      if (i + 1 < kSeq) tokens[sample * kSeq + i + 1] = id;
    }
  }
  return weft::global_batch(dp, {{"source", {kSourceSeq}, source},
                                 {"length", {}, lengths},
                                 {"tokens", {kSeq}, tokens},
                                 {"targets", {kSeq}, targets}});
}

void train(const weft::DeviceMesh& mesh) {
  const example::Sizes sizes{.vocabulary = 8};
  example::EncoderDecoder model(sizes);
  example::parallelize(model, "*coder.*", sizes, mesh);
  weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 5e-3},
                        [&](const weft::Batch& batch) { return model.loss(batch); });

  std::mt19937 random(0);
  weft::StepResult result;
  for (int step = 1; step <= kSteps; ++step) {
    result = trainer.step(draw_batch(mesh["dp"], random));
    if (mesh.rank() == 0 && step % 10 == 0)
      fmt::print("step {:2}  loss {:.3f}  memory_square {:.3f}\n", step, result.loss, result.metrics["memory_square"]);
  }
  weft::check(result.loss < 1, "the loss is {}, but guessing gives 1.9, and copying under 1.", result.loss);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "pp=2,dp=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
