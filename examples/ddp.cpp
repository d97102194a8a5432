// Data parallelism with whole weights on each rank (DDP), where the ranks have different amounts of data.
//
//     ddp [replicate=3]

#include <weft/weft.h>

#include <cstdio>

namespace {

constexpr int kVocabulary = 16, kWidth = 32, kSeq = 8, kRowsPerRank = 4;

struct NextToken : weft::Layer<NextToken> {
  weft::Embedding embed{kVocabulary, kWidth, {.deviation = 1}};
  weft::Linear hidden{kWidth, kWidth, {.bias = true}}, head{kWidth, kVocabulary};

  NextToken() { register_modules({{"embed", embed}, {"hidden", hidden}, {"head", head}}); }
  weft::DTensor forward(const weft::DTensor& tokens) const { return head(weft::relu(hidden(embed(tokens)))); }
};

int sequences_of(int rank) { return 30 + 45 * rank; }

void train(const weft::DeviceMesh& mesh) {
  NextToken model;
  weft::replicate(model);
  const auto loss = [&](const weft::Batch& batch) { return weft::cross_entropy(model(batch.tokens), batch.targets); };
  weft::Trainer trainer(model, mesh, weft::Sgd{.lr = 0.3, .momentum = 0.9}, loss);

  // This rank's own data, which counts upwards.
  std::vector<int32_t> text(sequences_of(mesh.rank()) * kSeq + 1);
  for (size_t i = 0; i < text.size(); ++i) text[i] = (i + mesh.rank()) % kVocabulary;

  // A rank that has run out passes an empty batch: it keeps up with the collectives, and adds nothing to the loss.
  int64_t trained = 0;
  std::span<const int32_t> rest = text;
  for (int step = 1;; ++step) {
    const size_t size = std::min<size_t>(rest.size() - 1, kRowsPerRank * kSeq);
    const weft::StepResult result =
        trainer.step(weft::local_batch(mesh, kRowsPerRank, kSeq, rest.first(size), rest.subspan(1, size)));
    if (result.count == 0) break;  // Every rank has run out, and all of them see that at the same step.
    rest = rest.subspan(size);
    trained += result.count;
    if (mesh.rank() == 0 && step % 4 == 0)
      fmt::print("step {:2}  {:3} tokens  loss {:.3f}\n", step, result.count, result.loss);
  }

  int64_t expected = 0;
  for (int rank = 0; rank < mesh.size(); ++rank) expected += sequences_of(rank) * kSeq;
  weft::check(trained == expected, "each of the {} tokens should count once, but {} did.", expected, trained);
  const std::span<const int32_t> sample = text;
  const double final_loss =
      trainer.evaluate(weft::local_batch(mesh, 1, kSeq, sample.first(kSeq), sample.subspan(1, kSeq))).loss;
  weft::check(final_loss < 2, "the loss should have fallen from 2.8 to under 2, but is {}.", final_loss);
}

}  // namespace

int main(int argc, char** argv) try {
  weft::launch(weft::parse_mesh_shape(argc > 1 ? argv[1] : "replicate=3"), train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
