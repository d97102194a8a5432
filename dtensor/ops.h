#pragma once

// The built-in ops. Each takes its inputs in any layout, and is differentiable.

#include "weft/dtensor/ops/activation.h"
#include "weft/dtensor/ops/attention.h"
#include "weft/dtensor/ops/compare.h"
#include "weft/dtensor/ops/create.h"
#include "weft/dtensor/ops/dropout.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/embedding.h"
#include "weft/dtensor/ops/experts.h"
#include "weft/dtensor/ops/functions.h"
#include "weft/dtensor/ops/gather.h"
#include "weft/dtensor/ops/linear.h"
#include "weft/dtensor/ops/loss.h"
#include "weft/dtensor/ops/matmul.h"
#include "weft/dtensor/ops/norm.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/dtensor/ops/reduce.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/dtensor/ops/topk.h"
