#include "weft/models/llama_config.h"

#include "weft/models/llama.h"
#include "weft/runtime/error.h"

namespace weft {

int64_t LlamaConfig::window(int64_t layer) const {
  if (windows.empty()) return 0;
  check(std::ssize(windows) == layers, "LlamaConfig: {} windows don't suit {} layers.", windows.size(), layers);
  return windows[layer];
}

double LlamaConfig::flops_per_token(int64_t seq) const { return Llama(*this).flops_per_token(seq); }

int64_t LlamaConfig::parameter_count() const { return Llama(*this).parameter_count(); }

}  // namespace weft
