#pragma once

#include "tests/programs/builder.h"

namespace weft::programs {

/// The program that a seed stands for. weft must accept every one, and give one device's result.
Program draw_program(uint64_t seed);

// The parts of drawing one. Each function that draws an op takes its inputs from the pool, and returns a
// [tokens, width] matrix for it.

// draw_ops.cpp: ops on tensors.
Value draw_arithmetic(Builder& b);
Value draw_activation(Builder& b);
Value draw_custom_op(Builder& b);
Value draw_product(Builder& b);
Value draw_columns(Builder& b);
Value draw_on_four_dimensions(Builder& b);
Value draw_composed_attention(Builder& b);
Value draw_across_samples(Builder& b);
Value add(Builder& b, Value x, Value y);
Value scale(Builder& b, Value x, float factor);
Value reshape_to(Builder& b, Value x, const Shape& shape);

// draw_indexing.cpp: elementwise functions, and ops that compare, choose and follow indices.
Value draw_function(Builder& b);
Value draw_indexing(Builder& b);
Value draw_experts(Builder& b);
Value draw_indexing_across_samples(Builder& b);

// draw_layers.cpp: calls of the built-in layers.
Value draw_embedding(Builder& b, Value tokens);
Value draw_linear(Builder& b);
Value draw_mlp(Builder& b);
Value draw_attention(Builder& b);
Value draw_norm(Builder& b);

// draw_model.cpp: the tree of blocks, and the loss.
void draw_model(Builder& b);
Value batch_tokens(Builder& b);

// draw_plan.cpp: hooks, frozen weights and the parallel plan.
void draw_plan(Builder& b);

}  // namespace weft::programs
