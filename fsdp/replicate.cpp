#include "weft/fsdp/replicate.h"

#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

void replicate(const Module& module, int64_t bucket_bytes) {
  std::vector<Parameter> bucket;
  std::string first_name;
  int64_t bytes = 0;
  for (const auto& [name, parameter] : module.named_parameters()) {
    check(!parameter.state().materialized(),
          "replicate: \"{}\" has its memory already; call replicate before materialize.", name);
    if (parameter.unit()) continue;
    if (bucket.empty()) first_name = name;
    bucket.push_back(parameter);
    bytes += product(parameter.shape()) * size_of(DType::f32);
    if (bytes < bucket_bytes) continue;
    std::make_shared<ParameterUnit>(first_name)->adopt(std::exchange(bucket, {}));
    bytes = 0;
  }
  std::make_shared<ParameterUnit>(first_name)->adopt(bucket);
}

}  // namespace weft
