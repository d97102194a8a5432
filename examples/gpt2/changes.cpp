#include "changes.h"

namespace gpt2 {

using weft::DTensor;
using weft::Module;

void cap_queries(weft::Gpt2& model) {
  for (weft::Gpt2Block& block : model.h) {
    block.attn.q_proj.add_hook(
        [](const DTensor& x, const Module::Forward& forward) { return Module::Outputs{soft_cap(forward(x)[0])}; });
  }
}

void add_dropout(weft::Gpt2& model, float probability) {
  for (weft::Gpt2Block& block : model.h) {
    for (Module* branch : std::initializer_list<Module*>{&block.attn, &block.mlp}) {
      const weft::Dropout& dropout = branch->add_module<weft::Dropout>("dropout", probability);
      branch->add_hook([&dropout](const DTensor& x, const Module::Forward& forward) {
        return Module::Outputs{dropout(forward(x)[0])};
      });
    }
  }
}

}  // namespace gpt2
