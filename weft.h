#pragma once

// The whole public API.

#include "weft/dtensor/dtensor.h"
#include "weft/dtensor/op.h"
#include "weft/dtensor/ops.h"
#include "weft/fsdp/fully_shard.h"
#include "weft/fsdp/replicate.h"
#include "weft/mesh/collectives.h"
#include "weft/mesh/launch.h"
#include "weft/models/export.h"
#include "weft/models/hugging_face.h"
#include "weft/models/llama.h"
#include "weft/models/llama_plan.h"
#include "weft/nn/layers.h"
#include "weft/nn/materialize.h"
#include "weft/nn/recompute.h"
#include "weft/runtime/error.h"
#include "weft/tp/parallelize.h"
#include "weft/train/checkpoint/checkpointer.h"
#include "weft/train/data/token_loader.h"
#include "weft/train/schedule.h"
#include "weft/train/trainer.h"
