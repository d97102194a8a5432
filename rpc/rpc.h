#pragma once

// Remote calls, for programs whose ranks do different things. docs/rpc.md is their manual.

#include "weft/rpc/autograd.h"
#include "weft/rpc/launch.h"
#include "weft/rpc/remote_module.h"
#include "weft/rpc/worker.h"
