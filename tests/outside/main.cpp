#include <weft/weft.h>

#include <cstdio>

int main() try {
  weft::launch({{"dp", 2}, {"tp", 2}}, [](const weft::DeviceMesh& mesh) {
    weft::Llama model(weft::open_llama("tiny").config);
    weft::parallelize_llama(model, mesh);
    const auto loss = [&](const weft::Batch& batch) { return model.loss(batch.tokens, batch.targets); };
    weft::Trainer trainer(model, mesh, weft::AdamW{.lr = 1e-2}, loss, {.dtype = weft::DType::bf16});

    const std::vector<int32_t> tokens{1, 2, 3, 4}, targets{2, 3, 4, 5};
    const weft::Batch batch = weft::local_batch(mesh["dp"], 1, 4, tokens, targets);
    const double first = trainer.step(batch).loss;
    for (int step = 0; step < 5; ++step) trainer.step(batch);
    const double last = trainer.evaluate(batch).loss;
    if (mesh.rank() == 0) std::printf("loss %.3f, then %.3f\n", first, last);
    weft::check(last < first / 2, "the loss should have halved.");
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
