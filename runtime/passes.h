#pragma once

#include "weft/runtime/program.h"

// Edits of a recorded program. They decide by whole allocations, never by sizes or offsets, so ranks that hold
// different shards make the same edits and still start their collectives in the same order.

namespace weft {

/// Whether one side writes an allocation that the other uses, so that they must stay in order.
bool conflict(std::span<const Use> a, std::span<const Use> b);

/// Drops the instructions whose only effect is on arena memory that nothing reads.
void remove_dead_code(Program& program);

/// Starts each Overlap::prefetch collective as soon as the one before it in its lane has finished, and any other
/// between temporaries ahead of the matrix products that it needn't wait for, as an input gradient's before the
/// weight's.
void prefetch(Program& program);

/// Lets each batch of Overlap::defer instructions run behind the work that follows it: the batch moves on by one
/// collective whenever a later batch begins, and finishes before anything else touches its memory.
void defer(Program& program);

}  // namespace weft
