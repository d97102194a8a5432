#pragma once

#include <weft/weft.h>

// Two changes to the built-in GPT-2, made from outside it. Make them before its parallel plan is applied.

namespace gpt2 {

/// An op of our own, with a kernel for each back end.
weft::DTensor soft_cap(const weft::DTensor& x);

/// Passes the queries of every block through `soft_cap`.
void cap_queries(weft::Gpt2& model);

/// Adds dropout to what attention and the MLP add to the residual, as `resid_pdrop` does in transformers.
void add_dropout(weft::Gpt2& model, float probability);

}  // namespace gpt2
