#pragma once

#include <span>

#include "weft/runtime/program.h"

namespace weft {

/// Throws unless the sends and receives in these programs, one for each stage in order, pair up and can all finish.
/// It assumes the strictest back end: a send waits for its receive, and only messages that are started together, with
/// nothing in between, are in flight together. A send that starts with a receive from the same stage also waits until
/// that stage has started the reply.
void check_no_deadlock(std::span<const Program* const> stages);

}  // namespace weft
