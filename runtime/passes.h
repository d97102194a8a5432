#pragma once

#include "weft/runtime/program.h"

// The passes only move or drop instructions. They decide by whole allocations, never by sizes or offsets, so ranks that
// hold different shards make the same edits and still start their collectives in the same order.

namespace weft::detail {

/// Runs the passes below in order, and throws unless the Verifier accepts the result.
void optimize(Program& program);

/// Drops the instructions whose only effect is on arena memory that nothing reads.
void remove_dead_code(Program& program);

/// Splits collectives into a start and a wait, and moves the start earlier. One that is marked Overlap::prefetch starts
/// as soon as its communicator's previous one has finished. Any other between temporaries starts ahead of the matrix
/// products that it doesn't depend on: an input gradient is reduced during the weight gradient's GEMM, for example.
void prefetch(Program& program);

/// Lets each group of Overlap::defer instructions run behind the work that follows it. A group moves on by one
/// collective whenever a later group begins, and it finishes before anything else touches its memory.
void defer(Program& program);

}  // namespace weft::detail
