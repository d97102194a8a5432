// An encoder with a padding mask, which has one label a sample and reports its accuracy. It learns whether a sequence
// has a certain token. The padding is full of that token, so only the mask makes the task possible.
//
//     encoder [dp=2,tp=2]

#include "encoder.h"

#include <cstdio>
#include <random>

namespace {

constexpr int kSamples = 16, kSeq = 8, kWanted = 0, kSteps = 60;

weft::Batch draw_batch(const weft::DeviceMesh& dp, std::mt19937& random) {
  std::vector<int32_t> ids(kSamples * kSeq, kWanted), lengths(kSamples), labels(kSamples);
  for (int sample = 0; sample < kSamples; ++sample) {
    lengths[sample] = 2 + random() % (kSeq - 1);
    labels[sample] = random() % 2;
    for (int i = 0; i < lengths[sample]; ++i) ids[sample * kSeq + i] = 1 + random() % 15;
    if (labels[sample] == 1) ids[sample * kSeq + random() % lengths[sample]] = kWanted;
  }
  return weft::global_batch(dp, {{"ids", {kSeq}, ids}, {"length", {}, lengths}, {"label", {}, labels}});
}

void train(const weft::DeviceMesh& mesh) {
  const example::Sizes sizes;
  example::Encoder model(sizes, /*classes=*/2);
  example::parallelize(model, "blocks.*", sizes, mesh);
  weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 3e-3},
                        [&](const weft::Batch& batch) { return model.loss(batch); });

  std::mt19937 random(0);
  for (int step = 1; step <= kSteps; ++step) {
    const weft::StepResult result = trainer.step(draw_batch(mesh["dp"], random));
    if (mesh.rank() == 0 && step % 10 == 0)
      fmt::print("step {:2}  loss {:.3f}  accuracy {:.2f}\n", step, result.loss, result.metrics["accuracy"]);
  }
  const double accuracy = trainer.evaluate(draw_batch(mesh["dp"], random)).metrics["accuracy"];
  weft::check(accuracy > 0.9, "the accuracy should have risen from 0.5 to over 0.9, but is {}.", accuracy);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "dp=2,tp=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
