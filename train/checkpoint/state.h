#pragma once

#include <functional>

#include "weft/nn/module.h"
#include "weft/train/io/tensor_store.h"

namespace weft {

namespace detail {

/// The part of the whole tensor that this rank holds.
Region local_region(const DTensor& tensor);

/// Whether this rank is the one to save its part of `tensor`. Ranks that hold the same part take turns, by `turn`.
bool saves_part(const DTensor& tensor, int64_t turn);

}  // namespace detail

/// Overwrites every tensor of `state` with this rank's part of the one of that name in `store`, however it was divided
/// when saved. If any is missing or misshapen, nothing is changed.
void load_state(const TensorStore& store, const StateDict& state);

namespace detail {

/// Called by every rank. On rank 0, calls `take` with a tensor's name, a region of a few megabytes and its elements, in
/// host memory and as `dtype`, until it has seen every element of `state` once.
void stream_to_first_rank(const StateDict& state, DType dtype,
                          const std::function<void(const std::string&, const Region&, const std::byte*)>& take);

}  // namespace detail

}  // namespace weft
