// Trains a small transformer on a 2-D mesh: FSDP over "dp", tensor and sequence parallel over "tp".
//
//     fsdp_tp [dp=2,tp=2]

#include <weft/weft.h>

#include <cstdio>

namespace {

using weft::DTensor;

constexpr int kVocabulary = 64, kWidth = 64, kHeadDim = 16, kBlocks = 2, kSeq = 32, kRowsPerRank = 4, kSteps = 60;

// The model knows nothing of the mesh. Activations are [tokens, features].
struct Block : weft::Layer<Block> {
  weft::RmsNorm attention_norm{kWidth}, mlp_norm{kWidth};
  weft::Linear q{kWidth, kWidth}, k{kWidth, kWidth}, v{kWidth, kWidth}, out{kWidth, kWidth};
  weft::Linear gate{kWidth, 3 * kWidth}, up{kWidth, 3 * kWidth}, down{3 * kWidth, kWidth};
  weft::Rope rope{kHeadDim, 10000};

  Block() {
    register_modules({{"attention_norm", attention_norm}, {"q", q}, {"k", k}, {"v", v}, {"out", out}});
    register_modules({{"mlp_norm", mlp_norm}, {"gate", gate}, {"up", up}, {"down", down}});
  }

  DTensor forward(DTensor x) const {
    const DTensor a = attention_norm(x);
    x = x + out(weft::attention(q(a), k(a), v(a), {.seq = kSeq, .head_dim = kHeadDim, .rope = &rope}));
    const DTensor m = mlp_norm(x);
    return x + down(weft::swiglu(gate(m), up(m)));
  }
};

struct Transformer : weft::Layer<Transformer> {
  weft::Embedding embed{kVocabulary, kWidth};
  weft::ModuleList<Block> blocks;
  weft::RmsNorm norm{kWidth};
  weft::Linear head{kWidth, kVocabulary};

  Transformer() {
    for (int i = 0; i < kBlocks; ++i) blocks.emplace_back();
    register_modules({{"embed", embed}, {"blocks", blocks}, {"norm", norm}, {"head", head}});
  }

  DTensor forward(const DTensor& tokens) const {
    DTensor x = embed(weft::flatten(tokens));
    for (const Block& block : blocks) x = block(x);
    return norm(x);
  }
};

// Sequences that count upwards, each from its own start and by its own stride.
weft::Batch make_batch(const weft::DeviceMesh& dp, int step) {
  std::vector<int32_t> tokens, targets;
  for (int row = 0; row < kRowsPerRank; ++row) {
    const int sample = (step * dp.size() + dp.rank()) * kRowsPerRank + row, stride = 1 + sample % 3;
    for (int i = 0; i < kSeq; ++i) {
      tokens.push_back((7 * sample + i * stride) % kVocabulary);
      targets.push_back((tokens.back() + stride) % kVocabulary);
    }
  }
  return weft::local_batch(dp, kRowsPerRank, kSeq, tokens, targets);
}

void train(const weft::DeviceMesh& mesh) {
  Transformer model;  // No memory yet: each rank will allocate only its own shards.

  const weft::Shard by_token{0};
  weft::parallelize_module(model, mesh["tp"],
                           {{"embed", weft::RowwiseParallel{.output = by_token}},
                            {"**.*norm", weft::SequenceParallel{}},
                            {"blocks.*.[qkv]", weft::ColwiseParallel{kHeadDim}},
                            {"blocks.*.out", weft::RowwiseParallel{kHeadDim, by_token}},
                            {"blocks.*.gate", weft::ColwiseParallel{}},
                            {"blocks.*.up", weft::ColwiseParallel{}},
                            {"blocks.*.down", weft::RowwiseParallel{.output = by_token}},
                            {"head", weft::ColwiseParallel{}}});
  for (Block& block : model.blocks) weft::fully_shard(block, mesh["dp"]);
  weft::fully_shard(model, mesh["dp"]);

  const auto loss = [&](const weft::Batch& batch) {
    return weft::linear_cross_entropy(model(batch.tokens), model.head, batch.targets);
  };
  weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 3e-3}, loss, {.dtype = weft::DType::bf16});

  weft::StepResult result;
  for (int step = 1; step <= kSteps; ++step) {
    result = trainer.step(make_batch(mesh["dp"], step));
    if (mesh.rank() == 0 && step % 10 == 0) std::printf("step %2d  loss %.3f\n", step, result.loss);
  }
  weft::check(result.loss < 2, "the loss should have fallen from 4.2 to under 2, but is {}.", result.loss);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "dp=2,tp=2"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
