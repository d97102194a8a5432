#include "kernels/cases.h"

// Each kernel at the sizes that it has in a model. Every rank runs it at once, and the rates are one rank's.

namespace weft::bench {
namespace {

std::vector<Case> list_cases(const DeviceMesh& mesh, Sizes sizes) {
  std::vector<Case> cases;
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const CaseList list{mesh, sizes, dtype, cases};
    add_product_cases(list);
    add_attention_cases(list);
    add_row_cases(list);
    add_expert_cases(list);
  }
  return cases;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  weft::bench::Sizes sizes;
  const auto cases = [&](const weft::DeviceMesh& mesh) {
    return weft::bench::list_cases(mesh, sizes.with_defaults(mesh.device().kind()));
  };
  return weft::bench::run_suite(
      argc, argv,
      {.description = "Times each kernel in both types.",
       .mesh = "dp=1",
       .options = {{"--tokens", &sizes.tokens, "Rows of the activations; by default 2048, or 16384 on CUDA"},
                   {"--hidden", &sizes.hidden, "The model's width; by default 512, or 2048 on CUDA"},
                   {"--vocabulary", &sizes.vocabulary, "By default 8192, or 32000 on CUDA"}},
       .cases = cases});
}
