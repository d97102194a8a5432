#include "weft/models/byte_tokenizer.h"

#include <fmt/format.h>

namespace weft::detail {
namespace {

/// Byte-level BPE with no merges. Its vocabulary names each byte as GPT-2's does: a printable byte by its own code
/// point, and the others in order from 256. A model is known by this exact text, so it must never change.
std::string byte_tokenizer_json() {
  std::string vocabulary;
  for (int byte = 0, next_stand_in = 256; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    vocabulary += fmt::format(R"({}"\u{:04x}": {})", byte == 0 ? "" : ", ", printable ? byte : next_stand_in++, byte);
  }
  return fmt::format(R"({{"version": "1.0", "added_tokens": [], "pre_tokenizer": {0}, "decoder": {0},)"
                     "\n"
                     R"( "model": {{"type": "BPE", "merges": [], "vocab": {{{1}}}}}}})"
                     "\n",
                     R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})",
                     vocabulary);
}

}  // namespace

void add_byte_tokenizer(StringMap& files) {
  files["tokenizer.json"] = byte_tokenizer_json();
  files["tokenizer_config.json"] =
      R"({"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"],)"
      "\n"
      R"( "clean_up_tokenization_spaces": false, "eos_token": null, "pad_token": null, "unk_token": null})"
      "\n";
}

bool has_byte_tokenizer(const StringMap& files) {
  const auto found = files.find("tokenizer.json");
  return found != files.end() && found->second == byte_tokenizer_json();
}

}  // namespace weft::detail
