// A libFuzzer target for everything that reads a user's files; scripts/fuzz runs it. Any input may be refused with an
// Error. Anything else, such as another exception, a sanitizer's report or a huge allocation, is a fault.

#include <cstdlib>
#include <fstream>

#include "weft/models/config_json.h"
#include "weft/models/hugging_face.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/data/token_stream.h"

namespace weft {

using namespace detail;

namespace {

/// In the working folder, which scripts/fuzz has filled with the files that go with it.
std::string put(const char* name, std::string_view contents) {
  std::ofstream(name, std::ios::binary) << contents;
  return name;
}

void read_everything(const TensorStore& store) {
  for (const std::string& name : store.names()) {
    store.require({name, store.shape(name)});
    store.fingerprint({name});
  }
}

void read_safetensors(std::string_view input) {
  Manifest manifest{.shards = {{put("shard.safetensors", input)}}};
  put(Manifest::kFileName, manifest.to_json());
  const SafetensorsFile file(manifest.shards[0].name);
  TensorStore store;
  for (const auto& [name, entry] : file.entries) store.add(file, name);
  read_everything(store);
  read_everything(Checkpoint(".").tensors());
}

void read_config(std::string_view input) {
  const ModelConfig config = ModelConfig::parse(input, "config.json");
  if (config.parameter_count() <= 0) std::abort();
  try {
    config.to_json(DType::bf16, input);
  } catch (const Error&) {
    std::abort();  // What can be trained must be possible to export.
  }
}

void read_as(std::string_view reader, std::string_view input) {
  if (reader == "safetensors") read_safetensors(input);
  if (reader == "config") read_config(input);
  if (reader == "manifest") Manifest::parse(input, "manifest.json").to_json();
  if (reader == "tokens") TokenStream({put("tokens", input)}).fingerprint();
  if (reader == "megatron") TokenStream({put("megatron.idx", input)}).fingerprint();
  if (reader == "index") {
    put(kWeightsIndexFile, input);
    open_model(".");
  }
}

}  // namespace
}  // namespace weft

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* reader = std::getenv("WEFT_FUZZ_READER");
  if (reader == nullptr) std::abort();
  try {
    weft::read_as(reader, {reinterpret_cast<const char*>(data), size});
    return 0;
  } catch (const weft::Error&) {
    return 0;
  }
}
