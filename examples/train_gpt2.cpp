// Checks an op of our own under every sharding, then puts it into GPT-2 and trains that under FSDP and TP.
//
//     train_gpt2 [dp=2,tp=2]

#include <cstdio>

#include "gpt2/changes.h"

namespace {

constexpr int kVocabulary = 37, kSeq = 16, kRowsPerRank = 4, kSteps = 80;

// Each sequence takes its own first two tokens in turn, which only attention can see.
weft::Batch alternating_tokens(const weft::DeviceMesh& dp, int step) {
  std::vector<int32_t> tokens, targets;
  for (int row = 0; row < kRowsPerRank; ++row) {
    const int sample = (step * dp.size() + dp.rank()) * kRowsPerRank + row;
    const int32_t pair[] = {sample % kVocabulary, (5 * sample + sample / kVocabulary % 3) % kVocabulary};
    for (int i = 0; i < kSeq; ++i) {
      tokens.push_back(pair[i % 2]);
      targets.push_back(pair[1 - i % 2]);
    }
  }
  return weft::local_batch(dp, kRowsPerRank, kSeq, tokens, targets);
}

void train(const weft::DeviceMesh& mesh) {
  weft::Gpt2 model({.vocab_size = kVocabulary,
                    .positions = kSeq,
                    .hidden_size = 48,
                    .intermediate_size = 192,
                    .layers = 2,
                    .heads = 3});
  gpt2::cap_queries(model);
  gpt2::add_dropout(model, 0.1F);
  weft::parallelize_model(model, mesh);
  weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 5e-3}, [&](const weft::Batch& b) { return model.loss(b); },
                        {.dtype = weft::DType::bf16});

  for (int step = 1; step <= kSteps; ++step) {
    const double loss = trainer.step(alternating_tokens(mesh["dp"], step)).loss;
    if (mesh.rank() == 0 && step % 10 == 0) std::printf("step %2d  loss %.3f\n", step, loss);
  }
  const double loss = trainer.evaluate(alternating_tokens(mesh["dp"], 0)).loss;
  weft::check(loss < 2, "without dropout, the loss should have fallen from 3.6 to under 2, but is {}.", loss);
}

}  // namespace

int main(int argc, char** argv) try {
  const auto op = [](const std::vector<weft::DTensor>& inputs) { return gpt2::soft_cap(inputs[0]); };
  fmt::print("soft_cap holds in {} sharded cases\n", weft::check_op(op, {{.shape = {5, 2}}}));
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "dp=2,tp=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
