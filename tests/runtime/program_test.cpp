#include "tests/runtime/programs.h"
#include "tests/support/errors.h"
#include "weft/runtime/executable.h"
#include "weft/runtime/rematerializer.h"

namespace weft::testing {

using namespace detail;

namespace {

TEST_F(Programs, OpsRunAtOnceOutsideARecording) { EXPECT_EQ(increment("a", constant(1)).values()[0], 2); }

TEST_F(Programs, ARecordingRunsNothingAndReplaysAsOftenAsAsked) {
  const Tensor counter = constant(0);
  Executable executable(*device, recorder.record([&] { increment("b", increment("a", counter), counter); }));
  EXPECT_EQ(kernels_run, 0);
  for (int i = 0; i < 3; ++i) executable.run();
  EXPECT_EQ(counter.values()[0], 6);
}

TEST_F(Programs, ValuesCannotBeReadInARecordingNorLeaveIt) {
  const Tensor one = constant(1);
  EXPECT_TRUE(fails_with({"being recorded"}, [&] { recorder.record([&] { one.values(); }); }));
  Tensor leaked;
  recorder.record([&] { leaked = increment("a", one); });
  EXPECT_TRUE(fails_with({"inside a recording"}, [&] { leaked.values(); }));
  EXPECT_TRUE(fails_with({"b:", "has ended"}, [&] { recorder.record([&] { increment("b", leaked); }); }));
}

TEST_F(Programs, WorkThatNothingReadsIsDropped) {
  const Tensor result = constant(0);
  EXPECT_EQ(compile_and_run([&] {
              const Tensor a = increment("a", result);
              collective("unread", increment("feeds unread", a));
              increment("b", a, result);
            }),
            "a\nb\n");
}

TEST_F(Programs, PrefetchStartsOneCollectiveAhead) {
  const Tensor weight = constant(1);
  const std::vector results{constant(0), constant(0), constant(0)};
  EXPECT_EQ(compile_and_run([&] {
              for (size_t i = 0; i < results.size(); ++i) {
                const ContextGuard context(recorder, Overlap::prefetch);
                increment(fmt::format("use{}", i), collective(fmt::format("gather{}", i), weight), results[i]);
              }
            }),
            "gather0\nstart gather1\nuse0\nwait gather1\nstart gather2\nuse1\nwait gather2\nuse2\n");
  for (const Tensor& result : results) EXPECT_EQ(result.values()[0], 3);
}

TEST_F(Programs, PrefetchStopsAtTheWriterOfItsInput) {
  const Tensor result = constant(0), other = constant(0);
  EXPECT_EQ(compile_and_run([&] {
              const Tensor input = increment("produce", result);
              increment("unrelated", other, other);
              const ContextGuard context(recorder, Overlap::prefetch);
              collective("gather", input, result);
            }),
            "produce\nstart gather\nunrelated\nwait gather\n");
  EXPECT_EQ(result.values()[0], 2);
}

TEST_F(Programs, DeferredGroupsAdvanceBehindLaterWorkAndFinishBeforeTheirReaders) {
  const Tensor zero = constant(0), total = constant(0);
  const std::vector results{constant(0), constant(0)};
  EXPECT_EQ(compile_and_run([&] {
              for (size_t i = 0; i < results.size(); ++i) {
                const Tensor gradient = increment(fmt::format("work{}", i), zero);
                const ContextGuard context(recorder, Overlap::defer);
                collective(fmt::format("second{}", i), collective(fmt::format("first{}", i), gradient), results[i]);
              }
              increment("read", results[1], total);
            }),
            "work0\nstart first0\nwork1\nwait first0\nstart second0\nstart first1\n"
            "wait second0\nwait first1\nstart second1\nwait second1\nread\n");
  EXPECT_EQ(total.values()[0], 4);
}

TEST_F(Programs, ThePlannerSharesMemoryOnlyBetweenLifetimesThatNeverMeet) {
  std::vector<Tensor> live{constant(0)};
  const Program program = recorder.record([&] {
    for (int64_t i = 1; i <= 300; ++i) {
      live.push_back(increment("a", live[i * 7 % live.size()], temporary(1 + i * 7919 % 1000)));
      if (live.size() > 8) live.erase(live.begin() + 1 + i * 5 % 7);
    }
  });
  const MemoryPlan plan = plan_memory(program);
  size_t total = 0;
  for (size_t i = 0; i < program.size(); ++i) {
    const Allocation* born = program[i].uses[1].allocation.get();
    const size_t begin = plan.slots.at(born).offset;
    total += born->bytes;
    EXPECT_LE(begin + born->bytes, plan.bytes);
    for (size_t j = 0; j < i; ++j) {
      const Allocation* older = program[j].uses[1].allocation.get();
      const auto [offset, last_use, lender] = plan.slots.at(older);
      EXPECT_TRUE(last_use < i || offset >= begin + born->bytes || offset + older->bytes <= begin) << i << " " << j;
    }
  }
  EXPECT_LT(plan.bytes, total / 10);
}

TEST_F(Programs, TemporariesBorrowOnlyMemoryThatIsAboutToBeOverwritten) {
  constexpr int64_t kPart = Device::kAlignment / sizeof(float);
  const Tensor zero = constant(0), lasting = Tensor::zeros(*device, {8 * kPart}, DType::f32);
  const auto part = [&](int64_t index) { return lasting.slice({index * kPart, (index + 1) * kPart}); };
  const Tensor strided = lasting.slice({4 * kPart, 8 * kPart}).reshape({2, 2 * kPart}).columns({0, kPart});
  const Program program = recorder.record([&] {
    std::vector saved{zero};
    while (saved.size() < 8) saved.push_back(increment("forward", saved.back()));
    increment("read first", part(0), part(0));
    increment("write", saved[7], part(1));
    increment("write", saved[6], part(2));
    recorder.emit({"add", [](std::span<const View>) {}}, std::vector<Operand>{saved[5], add_to(part(3))});
    increment("write with gaps", saved[4], strided);
    for (const size_t index : {3, 2, 1}) increment("write again", saved[index], part(1));
  });
  const std::vector<const Allocation*> lenders{lasting.buffer()->allocation.get()};
  Executable executable(*device, program, lenders);
  // Only the last temporary is dead before a part is overwritten, and that is part 2.
  for (size_t i = 0; i < 7; ++i) {
    const MemoryPlan::Slot slot = executable.memory_plan().slots.at(program[i].uses[1].allocation.get());
    EXPECT_EQ(slot.lender, i == 6 ? lenders[0] : nullptr) << i;
    EXPECT_TRUE(i < 6 || slot.offset == part(2).byte_offset());
  }
  EXPECT_EQ(executable.arena_bytes(), plan_memory(program).bytes - Device::kAlignment);
  executable.bind(device->allocate(executable.arena_bytes()), /*poison=*/true);
  executable.run();
  EXPECT_EQ(part(0).values()[0], 1);
  EXPECT_EQ(part(1).values()[0], 2);
  EXPECT_EQ(part(2).values()[0], 7);
}

TEST_F(Programs, AnEvictedBufferIsFreedAndThenRefilledByOnlyTheStepsThatItNeeds) {
  const Tensor zero = constant(0);
  Tensor saved, output;
  const auto captured = Rematerializer::capture(recorder, [&] {
    saved = increment("b", increment("a", zero));
    output = increment("c", saved);
  });
  const size_t before = device->allocated_bytes();
  captured->evict(std::vector{output});
  EXPECT_EQ(device->allocated_bytes(), before - Device::kAlignment);

  kernels_run = 0;
  EXPECT_EQ(output.values()[0], 3);
  EXPECT_EQ(kernels_run, 0);
  EXPECT_TRUE(fails_with({"every rank"}, [&] { saved.values(); }));
  restore(*saved.buffer());
  EXPECT_EQ(saved.values()[0], 2);
  EXPECT_EQ(kernels_run, 2);
}

TEST_F(Programs, ACheapCaptureLeavesWhatACollectiveWrote) {
  const Tensor result = constant(0), zero = constant(0);
  EXPECT_EQ(compile_and_run([&] {
              Tensor saved;
              const auto captured = Rematerializer::capture(
                  recorder, [&] { saved = increment("cheap", collective("costly", zero)); },
                  Rematerializer::Mode::cheap);
              increment("forward", saved, result);
              captured->evict();
              increment("backward", saved, result);
            }),
            "costly\ncheap\nforward\ncheap\nbackward\n");
  EXPECT_EQ(result.values()[0], 3);
}

TEST_F(Programs, WhatIsReplayedDoesNotDependOnWhichTensorsAreStillHeld) {
  const Tensor zero = constant(0);
  const auto replayed = [&](bool hold_the_last) {
    Tensor saved, last;
    Rematerializer::capture(recorder, [&] { last = increment("b", saved = increment("a", zero)); })->evict();
    if (!hold_the_last) last = {};
    kernels_run = 0;
    restore(*saved.buffer());
    return kernels_run;
  };
  EXPECT_EQ(replayed(false), 1);
  EXPECT_EQ(replayed(true), 1);
}

TEST_F(Programs, WhatWasMadeFromAStateThatTheBodyThenChangesIsKept) {
  const Tensor state = constant(0);
  Tensor saved;
  Rematerializer::capture(recorder, [&] {
    saved = increment("b", increment("read", state));
    increment("update", state, state);
  })->evict();
  restore(*saved.buffer());
  EXPECT_EQ(saved.values()[0], 2);
  EXPECT_EQ(state.values()[0], 1);
}

TEST_F(Programs, AReplayedCollectiveMayBeInFlightWithItsOriginal) {
  const Tensor zero = constant(0), first = constant(0), second = constant(0);
  const std::string listing = compile_and_run([&] {
    const Tensor input = increment("a", zero);
    Tensor gathered;
    const auto captured = Rematerializer::capture(recorder, [&] { gathered = collective("gather", input); });
    product("forward", gathered, first);
    captured->evict();
    increment("backward", gathered, second);
  });
  EXPECT_EQ(listing, "a\nstart gather\ngather\nforward\nwait gather\nbackward\n");
  EXPECT_EQ(first.values()[0], 3);
  EXPECT_EQ(second.values()[0], 3);
}

TEST_F(Programs, DeferredGroupsWithOneTargetFinishInOrder) {
  const Tensor zero = constant(0), total = constant(0);
  compile_and_run([&] {
    for (const int collectives : {3, 1}) {
      const ContextGuard context(recorder, Overlap::defer, &total);
      Tensor value = zero;
      for (int i = 0; i < collectives; ++i) value = collective("reduce", value);
      increment("store", value, total);
    }
  });
  EXPECT_EQ(total.values()[0], 2);
}

TEST_F(Programs, ADraftIsReplacedUnlessItsResultIsNeededFirst) {
  const Tensor zero = constant(0), result = constant(0), early = constant(0);
  const auto listing = [&](bool needed_first) {
    return compile_and_run([&] {
      const Tensor loss = temporary();
      const uint64_t draft = recorder.emit_draft([&] { increment("draft", zero, loss); });
      const Tensor total = increment("dependent", loss);
      increment("early", total, early);
      recorder.replace_draft(draft, loss, [&] {
        increment("replacement", zero, loss);
        if (needed_first) increment("gradient", total);
      });
      increment("late", total, result);
    });
  };
  EXPECT_EQ(listing(false), "replacement\ndependent\nearly\nlate\n");
  EXPECT_EQ(result.values()[0], 3);
  EXPECT_EQ(listing(true), "draft\ndependent\nearly\nlate\n");
  EXPECT_EQ(early.values()[0], 3);
}

TEST_F(Programs, AnEvictedBufferThatIsNeverNeededLeaksNothing) {
  {
    Tensor saved;
    const Tensor zero = constant(0);
    Rematerializer::capture(recorder, [&] { saved = increment("b", increment("a", zero)); })->evict();
  }
  EXPECT_EQ(device->allocated_bytes(), 0U);
}

}  // namespace
}  // namespace weft::testing
