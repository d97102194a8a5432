#include "weft/runtime/verifier.h"

#include "tests/runtime/programs.h"
#include "tests/support/errors.h"

namespace weft::testing {

using namespace detail;

namespace {

/// Each test records a sound program, and then edits it as a faulty pass might.
class Verification : public Programs {
 protected:
  using Edit = std::function<void(Program&)>;

  static ::testing::AssertionResult refuses(Program program, const Edit& edit,
                                            std::initializer_list<std::string_view> phrases) {
    const Verifier verifier(program);
    verifier.check(program);
    edit(program);
    return fails_with(phrases, [&] { verifier.check(program); });
  }

  static Edit swap(size_t a, size_t b) {
    return [=](Program& program) { std::swap(program[a], program[b]); };
  }
  static Edit drop(size_t index) {
    return [=](Program& program) { program.erase(program.begin() + static_cast<ptrdiff_t>(index)); };
  }

  /// Gathers into the second half of a pair, while a product reads the first half.
  Program overlapped_gather() {
    return recorder.record([&] {
      const Tensor pair = temporary(2), own = pair.slice({0, 1}), other = pair.slice({1, 2});
      increment("copy", zero, own);
      Emitted started = recorder.start(increment_at_wait("gather"), std::vector<Operand>{zero, write_to(other)});
      product("first piece", own, result);
      recorder.wait(std::move(started));
      product("second piece", other, result);
    });
  }

  Tensor zero = constant(0), result = constant(0);
};

TEST_F(Verification, RefusesAReadThatPassesItsWriteOrLosesIt) {
  const Program program = recorder.record([&] { increment("b", increment("a", zero), result); });
  EXPECT_TRUE(refuses(program, swap(0, 1), {"`b`", "other values", "\"input\""}));
  EXPECT_TRUE(refuses(program, drop(0), {"`b`", "other values"}));
}

TEST_F(Verification, RefusesAWriteThatPassesARead) {
  const Program program = recorder.record([&] {
    increment("read", zero, result);
    increment("overwrite", constant(5), zero);
  });
  EXPECT_TRUE(refuses(program, swap(0, 1), {"`read`", "other values"}));
}

TEST_F(Verification, RefusesALostOrReorderedResult) {
  const Program program = recorder.record([&] {
    for (const char* name : {"a", "b"}) increment(name, zero, result);
  });
  EXPECT_TRUE(refuses(program, swap(0, 1), {"other results"}));
  EXPECT_TRUE(refuses(program, drop(1), {"other results"}));
}

TEST_F(Verification, AcceptsWritesToDifferentPartsOfABufferInAnyOrder) {
  const Tensor slab = Tensor::zeros(*device, {2}, DType::f32);
  Program program = recorder.record([&] {
    for (const int64_t i : {0, 1}) increment("part", zero, slab.slice({i, i + 1}));
    increment("read", slab, result);
  });
  const Verifier verifier(program);
  std::swap(program[0], program[1]);
  EXPECT_NO_THROW(verifier.check(program));
}

TEST_F(Verification, RefusesAProductThatReadsRowsStillInFlight) {
  const Edit read_both_halves = [](Program& program) { program[2].uses[0].view.cols = 2; };
  EXPECT_TRUE(refuses(overlapped_gather(), read_both_halves, {"`first piece` reads", "`start gather` is still using"}));
  EXPECT_TRUE(refuses(overlapped_gather(), swap(3, 4), {"`second piece` reads", "still using"}));
}

TEST_F(Verification, RefusesAWriteToTheInputOfACollectiveInFlight) {
  const Edit overwrite_input = [](Program& program) { program[2].uses[1].allocation = program[1].uses[0].allocation; };
  EXPECT_TRUE(refuses(overlapped_gather(), overwrite_input, {"`first piece` writes", "still using"}));
}

TEST_F(Verification, RefusesAStartOrAWaitAlone) {
  EXPECT_TRUE(refuses(overlapped_gather(), drop(1), {"`wait gather` has no start"}));
  EXPECT_TRUE(refuses(overlapped_gather(), [](Program& program) { program.resize(3); }, {"has no wait"}));
}

TEST_F(Verification, RefusesOneCallInFlightTwice) {
  const Program program = recorder.record([&] {
    Emitted started = recorder.start(increment_at_wait("first"), std::vector<Operand>{zero, write_to(result)});
    collective("second", zero, constant(0));
    recorder.wait(std::move(started));
  });
  const Edit share_the_call = [](Program& edited) { edited[1].action.collective = edited[0].action.collective; };
  EXPECT_TRUE(refuses(program, share_the_call, {"`second`", "still in flight"}));
}

}  // namespace
}  // namespace weft::testing
