#pragma once

#include "weft/train/io/safetensors.h"

namespace weft::detail {

/// Adds the files of a tokenizer whose ids are the bytes of the text's UTF-8, with no special tokens.
void add_byte_tokenizer(StringMap& files);
bool has_byte_tokenizer(const StringMap& files);

}  // namespace weft::detail
