#pragma once

#include <vector>

#include "weft/train/batch.h"

namespace weft::detail {

/// `batch` with only its samples sharded, by kBySample. It is the same tensors if they are so already.
Batch by_sample(const Batch& batch);
/// Whether they are. Unlike `by_sample`, it allocates nothing.
bool is_by_sample(const Batch& batch);

/// Whether the two have tensors of the same names, shapes, types and layouts.
bool have_same_form(const Batch& a, const Batch& b);

/// The number of samples, over all ranks, in each micro-batch of `batch`. Each rank takes `per_rank` of its own at a
/// time, so only the last can be short or uneven, and none is padded. If `per_rank` is 0, there are up to `count`.
std::vector<int64_t> micro_batch_sizes(const Batch& batch, int64_t per_rank, int64_t count);

/// Zeroed tensors like those of `batch`, with room for `samples` of its samples.
Batch batch_like(const Batch& batch, int64_t samples);
/// The same with no memory.
Batch placeholders_like(const Batch& batch, int64_t samples);

/// For each sample of parts[index], on any rank, its index in `batch` when `copy_samples` fills the parts from 0 on.
std::vector<int64_t> sample_numbers(const Batch& batch, const std::vector<Batch>& parts, size_t index);

/// Fills `part` with this rank's samples of `batch` from `first` on, and returns the index after them. It isn't
/// recorded, and allocates nothing.
int64_t copy_samples(const Batch& batch, int64_t first, const Batch& part);

}  // namespace weft::detail
