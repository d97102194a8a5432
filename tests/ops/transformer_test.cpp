#include <cmath>

#include "tests/ops/op_test.h"

namespace weft::testing {
namespace {

WEFT_OP_SUITE(LinearOp);
WEFT_OP_SUITE(NormOp);
WEFT_OP_SUITE(AttentionOp);
WEFT_OP_SUITE(EmbeddingOp);
WEFT_OP_SUITE(LossOp);

TEST_P(LinearOp, HoldsUnderEverySharding) {
  expect_op([](In x) { return linear(x[0], x[1], x[2]); }, {{{5, 4}}, {{2, 4}}, {{2}}});
  expect_op([](In x) { return linear(x[0], x[1]); }, {bf16({2, 2, 4}), bf16({5, 4})});
  expect_op([](In x) { return linear(x[0], x[0]); }, {{{5, 4}}});
}

TEST_P(LinearOp, SeveralProjectionsMayEachHaveTheirOwnShardingAndBias) {
  expect_op([](In x) { return linear(x[0], {{x[1], x[2]}, {x[3]}, {x[4], x[5]}}); },
            {{{5, 4}}, {{2, 4}}, {{2}}, {{4, 4}}, {{1, 4}}, {{1}}});
  expect_op([](In x) { return linear(x[0], {{x[1], x[2]}, {x[1], x[2]}}); }, {{{2, 2, 4}}, {{5, 4}}, {{5}}});
}

TEST_P(LinearOp, ProjectionsFeedOpsThatWriteIntoTheirJointGradient) {
  const auto mixed = [](In x) {
    const std::vector<DTensor> y = linear(x[0], {{x[1]}, {x[1]}, {x[1]}, {x[1]}});
    return std::vector{swiglu(y[0], y[1]), slice(y[2], 0, 0, 1), sum(y[3], {1, 2})};
  };
  expect_op(mixed, {{{2, 2, 4}}, {{5, 4}}});
}

TEST_P(LinearOp, RowParallelAddsItsBiasOnce) {
  on_mesh({{"tp", 2}}, [](const DeviceMesh& mesh) {
    const DTensor bias = tensor(mesh, {2}, {1, 2}).detach(true);
    const DTensor y = linear(counting(mesh, {4, 6}, Shard{1}), tensor(mesh, {2, 6}, Floats(12), Shard{1}), bias);
    EXPECT_EQ(y.placement("tp"), Placement(Partial{}));
    expect_values(y, {4, 2}, {1, 2, 1, 2, 1, 2, 1, 2});
    sum(y).backward();
    expect_values(bias.grad(), {2}, {4, 4});
  });
}

std::vector<DTensor> both(const std::array<DTensor, 2>& pair) { return {pair[0], pair[1]}; }

TEST_P(NormOp, RmsNormHoldsUnderEveryShardingByRowAndByHead) {
  expect_op([](In x) { return rms_norm(x[0], x[1], 1e-5F); }, {{{2, 2, 5}}, {{5}}});
  expect_op([](In x) { return rms_norm(x[0], x[1], 1e-5F); }, {{{2, 12}}, {{3}}});
  expect_op([](In x) { return both(add_rms_norm(x[0], x[1], x[2], 1e-5F)); }, {{{2, 5}}, {{2, 5}}, {{5}}});
  expect_op([](In x) { return both(add_rms_norm(x[0], x[0], x[1], 1e-5F)); }, {bf16({2, 8}), bf16({4})});
}

TEST_P(NormOp, LayerNormHoldsUnderEveryShardingByRowAndByHead) {
  expect_op([](In x) { return layer_norm(x[0], x[1], x[2], 1e-5F); }, {{{2, 2, 5}}, {{5}}, {{5}}});
  expect_op([](In x) { return layer_norm(x[0], x[1], x[1], 1e-5F); }, {{{2, 16}}, {{4}}});
  expect_op([](In x) { return both(add_layer_norm(x[0], x[1], x[2], {}, 1e-5F)); }, {{{2, 5}}, {{2, 5}}, {{5}}});
  expect_op([](In x) { return both(add_layer_norm(x[0], x[0], x[1], x[2], 1e-5F)); },
            {bf16({2, 8}), bf16({8}), bf16({8})});
}

TEST_P(NormOp, LayerNormCentresScalesAndShifts) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = tensor(mesh, {2, 2}, {10000, 10006, 1, -5}, Shard{0});
    expect_values(layer_norm(x, tensor(mesh, {2}, {5, 10}), tensor(mesh, {2}, {1, 2}), 16), {2, 2}, {-2, 8, 4, -4});
    EXPECT_TRUE(fails_with({"layer_norm", "[3]", "[2, 2]"}, [&] { layer_norm(x, counting(mesh, {3}), {}, 1); }));
  });
}

/// Two sequences of three tokens, with heads of two elements.
std::vector<OpInput> heads(int64_t queries, int64_t keys) {
  return {{{6, 2 * queries}}, {{6, 2 * keys}}, {{6, 2 * keys}}};
}

DTensor attend_with_rope(In x) {
  const Rope rope(2, 100);
  return attention(x[0], x[1], x[2], {.seq = 3, .head_dim = 2, .rope = &rope});
}

TEST_P(AttentionOp, HoldsUnderEveryShardingWhetherOrNotKvHeadsDivide) {
  expect_op(attend_with_rope, heads(4, 2));
  expect_op(attend_with_rope, heads(9, 3));
  expect_op(attend_with_rope, heads(2, 1));
}

TEST_P(AttentionOp, HoldsWithoutAMaskWithAWindowAndOnOneTensor) {
  expect_op([](In x) { return attention(x[0], x[1], x[2], {.seq = 3, .head_dim = 2, .causal = false}); }, heads(2, 2));
  expect_op([](In x) { return attention(x[0], x[0], x[0], {.seq = 3, .head_dim = 2, .window = 2}); }, {bf16({6, 8})});
}

TEST_P(AttentionOp, AgreesWithMatmulAndSoftmax) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor x = gelu(counting(mesh, {6, 8}, Shard{1}) / 16 - 1);
    const DTensor by_head = transpose(reshape(x, {2, 3, 2, 4}), 1, 2);
    const DTensor plain = matmul(softmax(matmul(by_head, transpose(by_head)) / 2), by_head);
    expect_values(attention(x, x, x, {.seq = 3, .head_dim = 4, .causal = false}), {6, 8},
                  transpose(plain, 1, 2).full_tensor().values());
  });
}

TEST_P(AttentionOp, DocumentsHoldUnderEveryShardingOfUnevenSamplesAndHeads) {
  const Floats positions{0, 1, 0, 0, 1, 2, 0, 0, 1, 0, 0, 0};
  const auto attend = [](bool causal) {
    return [=](In x) {
      const Rope rope(2, 100);
      return attention(x[0], x[1], x[2], {.seq = 3, .head_dim = 2, .rope = &rope, .causal = causal, .positions = x[3]});
    };
  };
  expect_op(attend(true), {{{12, 10}}, {{12, 2}}, {{12, 2}}, {{4, 3}, DType::i32, positions}});
  expect_op(attend(false), {{{12, 10}}, {{12, 10}}, {{12, 10}}, {{12}, DType::i32, positions}});
}

TEST_P(AttentionOp, RangesOverKeysOfAnotherLengthHoldUnderEverySharding) {
  const auto attend = [](In x) {
    return attention(
        x[0], x[1], x[2],
        {.seq = 2, .head_dim = 2, .causal = false, .scale = 1.5, .key_seq = 5, .first_key = x[3], .end_key = x[4]});
  };
  expect_op(attend, {{{8, 8}}, {{20, 4}}, {{20, 4}}, ids({4, 2}, 3), {{4}, DType::i32, {5, 0, 9, 3}}});
  expect_op(attend, {bf16({4, 6}), bf16({10, 6}), bf16({10, 6}), ids({2}, 2), ids({4}, 7)});
}

// With queries of zero, a result is the mean of the values that the query sees, and each value is its key's index.
TEST_P(AttentionOp, EachMaskLeavesTheKeysThatItSays) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const auto expect_means = [&](AttentionSettings settings, const Floats& means) {
      settings.seq = 4;
      settings.head_dim = 1;
      const DTensor v = counting(mesh, {settings.key_seq > 0 ? settings.key_seq : 4, 1}) + 1;
      expect_values(attention(tensor(mesh, {4, 1}, Floats(4)), v, v, settings), {4, 1}, means);
    };
    expect_means({.window = 1, .key_seq = 6}, {3, 4, 5, 6});
    expect_means({.key_seq = 2}, {0, 0, 1, 1.5});
    expect_means({.causal = false, .end_key = id_tensor(mesh, {1}, {3})}, {2, 2, 2, 2});
    expect_means({.causal = false, .end_key = id_tensor(mesh, {4}, {2, 2, 3, 4})}, {1.5, 1.5, 2, 2.5});
    expect_means({.first_key = id_tensor(mesh, {1, 4}, {1, -5, 2, 9})}, {0, 1.5, 3, 0});
    expect_means({.positions = id_tensor(mesh, {4}, {0, 0, 1, 2})}, {1, 2, 2.5, 3});
    expect_means({.causal = false, .positions = id_tensor(mesh, {4}, {0, 1, 2, 0})}, {2, 2, 2, 4});
  });
}

TEST_P(AttentionOp, PackedDocumentsAgreeWithEachAloneAlsoWhenRotatedInPlace) {
  on_one_device([](const DeviceMesh& mesh) {
    const Rope rope(4, 10);
    const DTensor x = (counting(mesh, {7, 4}) / 14 - 1).detach(true);
    const auto attend = [&](const DTensor& part, const DTensor& positions) {
      return attention(
          part * 2, part * -1, part,
          {.seq = part.shape()[0], .head_dim = 4, .rope = &rope, .in_place = true, .positions = positions});
    };
    const auto with_gradient = [&](const std::function<DTensor(const DTensor&)>& function) {
      const DTensor leaf = x.detach(true), out = function(leaf);
      sum(out * out).backward();
      return concatenate({out.detach(), leaf.grad()}, 0);
    };
    const DTensor packed =
        with_gradient([&](const DTensor& all) { return attend(all, id_tensor(mesh, {7}, {0, 1, 2, 0, 1, 2, 3})); });
    const DTensor alone = with_gradient([&](const DTensor& all) {
      return concatenate({attend(slice(all, 0, 0, 3), {}), attend(slice(all, 0, 3, 7), {})}, 0);
    });
    expect_values(packed, {14, 4}, alone.full_tensor().values());
  });
}

TEST_P(AttentionOp, SaysWhichSettingDoesNotFit) {
  on_one_device([](const DeviceMesh& mesh) {
    const DTensor q = counting(mesh, {6, 2}), k = counting(mesh, {12, 2}), two = id_tensor(mesh, {2}, {0, 0});
    const Rope rope(2, 10);
    const auto attend = [&](const DTensor& keys, AttentionSettings settings) {
      settings.seq = 3;
      settings.head_dim = 2;
      return [=] { attention(q, keys, keys, settings); };
    };
    EXPECT_TRUE(fails_with({"[12, 2]", "key_seq"}, attend(k, {})));
    EXPECT_TRUE(fails_with({"rope", "6 and 3"}, attend(k, {.rope = &rope, .key_seq = 6})));
    EXPECT_TRUE(fails_with({"scale", "-1"}, attend(q, {.scale = -1})));
    EXPECT_TRUE(fails_with({"end_key is f32 [2]"}, attend(q, {.end_key = counting(mesh, {2})})));
    EXPECT_TRUE(fails_with({"positions is i32 [2]", "[6] or [2, 3]"}, attend(q, {.positions = two})));
    EXPECT_TRUE(fails_with({"rotate: positions"}, [&] { rotate(q, rope, 3, two); }));
  });
}

TEST_P(AttentionOp, RotationHoldsUnderEverySharding) {
  expect_op([](In x) { return rotate(x[0], Rope(4, 100), 3, x[1]); }, {{{6, 8}}, ids({2, 3}, 3)});
  expect_op([](In x) { return rotate(x[0], Rope(4, 100), 3); }, {{{6, 8}}});
}

TEST_P(AttentionOp, RotationInBf16TellsPosition256From257) {
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor ones = tensor(mesh, {258, 2}, Floats(516, 1), Shard{0}, DType::bf16);
    const Floats turned = rotate(ones, Rope(2, 10000), 258).full_tensor().values();
    for (const int position : {256, 257}) {
      EXPECT_NEAR(turned[2 * position], std::cos(position) - std::sin(position), 0.005);
      EXPECT_NEAR(turned[2 * position + 1], std::cos(position) + std::sin(position), 0.005);
    }
  });
}

TEST_P(EmbeddingOp, HoldsUnderEverySharding) {
  expect_op([](In x) { return embedding(x[0], x[1]); }, {ids({2, 5}, 4), {{4, 2}}});
  expect_op([](In x) { return embedding(positions(x[0]), x[1]); }, {ids({2, 4}, 9), bf16({5, 2})});
}

TEST_P(EmbeddingOp, ThePaddingRowGetsNoGradient) {
  CheckOptions options = sweep();
  options.probes = 0;  // The padding row does change the output.
  expect_op([](In x) { return embedding(x[0], x[1], 2); }, {ids({2, 5}, 4), {{4, 2}}}, options);
  on_mesh({{"x", 2}}, [](const DeviceMesh& mesh) {
    const DTensor table = counting(mesh, {3, 1}, Shard{0}).detach(true);
    const DTensor rows = embedding(id_tensor(mesh, {4}, {2, 1, 2, 1}), table, 2);
    expect_values(rows, {4, 1}, {2, 1, 2, 1});
    sum(rows).backward();
    expect_values(table.grad(), {3, 1}, {0, 2, 0});
  });
}

std::vector<DTensor> head_loss(In x) {
  const Loss loss = linear_cross_entropy(x[0], x[1], x[2]);
  return {loss.sum, loss.count};
}

OpInput some_targets() { return {{2, 3}, DType::i32, {3, kIgnoredTarget, 0, 1, 3, 2}}; }

TEST_P(LossOp, TheFusedHeadHoldsUnderEverySharding) {
  expect_op(head_loss, {{{2, 3, 2}}, {{4, 2}}, some_targets()});
  expect_op(head_loss, {bf16({2, 4}), bf16({5, 4}), ids({2}, 5)});
  expect_op([](In x) { return linear_cross_entropy(x[0], x[0], x[1]).mean(); }, {{{4, 2}}, ids({4}, 4)});
}

TEST_P(LossOp, CrossEntropyHoldsUnderEverySharding) {
  expect_op([](In x) { return cross_entropy(x[0], x[1]).mean(); }, {{{2, 3, 4}}, some_targets()});
  expect_op([](In x) { return cross_entropy(x[0], x[1]).sum; }, {bf16({2, 5}), ids({2}, 5)});
}

TEST_P(LossOp, ChunksAgreeWithWholeLogitsAlsoWhenRanksHaveDifferentNumbersOfThem) {
  const int64_t rows = on_cpu() ? 1025 : 8193;
  on_mesh({{"dp", 2}, {"tp", 2}}, [&](const DeviceMesh& mesh) {
    std::vector<int32_t> classes(rows);
    for (int row = 0; row < rows; ++row) classes[row] = row % 4 - 1;
    const DTensor targets = id_tensor(mesh["dp"], {rows}, classes);
    const DTensor x = counting(mesh["dp"], {rows, 2}, Shard{0}) / static_cast<float>(rows);
    const DTensor weight = counting(mesh["tp"], {3, 2}, Shard{0}) / 4;
    const auto results = [&](bool fused) {
      const DTensor a = x.detach(true), w = weight.detach(true);
      const DTensor loss = (fused ? linear_cross_entropy(a, w, targets) : cross_entropy(linear(a, w), targets)).mean();
      loss.backward();
      return concatenate({reshape(loss, {1}), flatten(w.grad()), flatten(a.grad()) * static_cast<float>(rows)}, 0);
    };
    const Floats whole = results(false).full_tensor().values();
    expect_values(results(true), {7 + 2 * rows}, whole);
  });
}

TEST_P(LossOp, ZeroLogitsGiveTheLogarithmOfAVocabularyThatDoesntDivide) {
  for (const int ranks : {1, 2, 4}) {
    on_mesh({{"tp", ranks}}, [](const DeviceMesh& mesh) {
      const DTensor x = counting(mesh, {3, 2}), weight = tensor(mesh, {11, 2}, Floats(22), Shard{0});
      const DTensor targets = id_tensor(mesh, {3}, {10, kIgnoredTarget, 0});
      EXPECT_FLOAT_EQ(linear_cross_entropy(x, weight, targets).mean().item(), std::log(11.0F));
      EXPECT_FLOAT_EQ(cross_entropy(linear(x, weight), targets).mean().item(), std::log(11.0F));
      EXPECT_TRUE(fails_with({"[11, 2]", "targets [3]"}, [&] { cross_entropy(weight, targets); }));
    });
  }
}

}  // namespace
}  // namespace weft::testing
