// Cuts a Llama into pipeline stages and trains copies of the pipeline side by side.
//
//     pipeline [pp=2,replicate=2]

#include <weft/weft.h>

#include <cstdio>

namespace {

constexpr int kVocabulary = 64, kSeq = 16, kRowsPerReplica = 8, kSteps = 40;

// Sequences that count upwards from different starts.
weft::Batch make_batch(const weft::DeviceMesh& replicas, int step) {
  std::vector<int32_t> tokens, targets;
  for (int i = 0; i < kRowsPerReplica * kSeq; ++i) {
    tokens.push_back((5 * (step + replicas.rank() + i / kSeq) + i) % kVocabulary);
    targets.push_back((tokens.back() + 1) % kVocabulary);
  }
  return weft::local_batch(replicas, kRowsPerReplica, kSeq, tokens, targets);
}

void train(const weft::DeviceMesh& mesh) {
  weft::Llama model({.vocab_size = kVocabulary,
                     .hidden_size = 32,
                     .intermediate_size = 64,
                     .layers = 4,
                     .heads = 2,
                     .kv_heads = 2,
                     .head_dim = 16,
                     .tie_embeddings = true});
  weft::replicate(model);
  // The blocks are dealt out by cost. To choose for yourself: {.cuts = {"layers.3"}}.
  weft::split_stages(model, mesh["pp"], {.blocks = "layers.*"});

  // Each step passes four micro-batches through the stages, and then sums the replicas' gradients once.
  const auto loss = [&](const weft::Batch& batch) { return model.loss(batch.tokens, batch.targets); };
  weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 1e-2}, loss,
                        {.micro_batch = 2, .reduce_every_micro_batch = false});

  weft::StepResult result;
  for (int step = 1; step <= kSteps; ++step) {
    result = trainer.step(make_batch(mesh["replicate"], step));
    if (mesh.rank() == 0 && step % 10 == 0) std::printf("step %2d  loss %.3f\n", step, result.loss);
  }
  weft::check(result.loss < 1, "the loss should have fallen from 4.2 to under 1, but is {}.", result.loss);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "pp=2,replicate=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
