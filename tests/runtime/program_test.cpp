#include "tests/support/errors.h"
#include "weft/runtime/executable.h"
#include "weft/runtime/recipe.h"

namespace weft::testing {
namespace {

/// Programs over tensors of one number, with an op that adds one and a "collective" that does so at its wait.
class Programs : public ::testing::Test {
 protected:
  Tensor constant(float value) { return Tensor::from_values(*device, {1}, std::vector{value}); }
  Tensor temporary(int64_t size = 1) { return Tensor::empty(*device, {size}, DType::f32); }

  Tensor increment(const std::string& name, const Tensor& in, Tensor out = {}) {
    if (!out) out = temporary();
    const auto run = [this](std::span<const View> views) {
      *views[1].row<float>(0) = *views[0].row<float>(0) + 1;
      ++kernels_run;
    };
    recorder.emit({name, run}, std::vector<Operand>{in, write_to(out)});
    return out;
  }

  Tensor collective(const std::string& name, const Tensor& in, Tensor out = {}) {
    if (!out) out = temporary();
    const auto held = std::make_shared<std::vector<View>>();
    recorder.emit({.name = name,
                   .run = [held](std::span<const View> views) { held->assign(views.begin(), views.end()); },
                   .wait = [held] { *(*held)[1].row<float>(0) = *(*held)[0].row<float>(0) + 1; }},
                  std::vector<Operand>{in, write_to(out)});
    return out;
  }

  /// Runs the optimised program with dead memory poisoned, and lists it.
  std::string compile_and_run(const std::function<void()>& body) {
    Executable executable(*device, recorder.record(body));
    executable.bind(device->allocate(executable.arena_bytes()), true);
    executable.run();
    return to_string(executable.program());
  }

  std::shared_ptr<Device> device = make_cpu_device();
  Recorder& recorder = device->recorder();
  int kernels_run = 0;
};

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

TEST_F(Programs, DeferredBatchesAdvanceBehindLaterWorkAndFinishBeforeTheirReaders) {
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
      const auto [offset, last_use] = plan.slots.at(older);
      EXPECT_TRUE(last_use < i || offset >= begin + born->bytes || offset + older->bytes <= begin) << i << " " << j;
    }
  }
  EXPECT_LT(plan.bytes, total / 10);
}

TEST_F(Programs, AnEvictedBufferIsFreedAndThenRefilledByOnlyTheStepsThatItNeeds) {
  const Tensor zero = constant(0);
  Tensor saved, output;
  const auto recipe = Recipe::note(recorder, [&] {
    saved = increment("b", increment("a", zero));
    output = increment("c", saved);
  });
  const size_t before = device->allocated_bytes();
  recipe->evict(std::vector{output});
  EXPECT_EQ(device->allocated_bytes(), before - Device::kAlignment);

  kernels_run = 0;
  EXPECT_EQ(output.values()[0], 3);
  EXPECT_EQ(kernels_run, 0);
  EXPECT_TRUE(fails_with({"every rank"}, [&] { saved.values(); }));
  restore(*saved.buffer());
  EXPECT_EQ(saved.values()[0], 2);
  EXPECT_EQ(kernels_run, 2);
}

TEST_F(Programs, ACheapRecipeLeavesWhatACollectiveWrote) {
  const Tensor result = constant(0), zero = constant(0);
  EXPECT_EQ(compile_and_run([&] {
              Tensor saved;
              const auto recipe =
                  Recipe::note(recorder, [&] { saved = increment("cheap", collective("costly", zero)); }, true);
              increment("forward", saved, result);
              recipe->evict();
              increment("backward", saved, result);
            }),
            "costly\ncheap\nforward\ncheap\nbackward\n");
  EXPECT_EQ(result.values()[0], 3);
}

TEST_F(Programs, AnEvictedBufferThatIsNeverNeededLeaksNothing) {
  {
    Tensor saved;
    const Tensor zero = constant(0);
    Recipe::note(recorder, [&] { saved = increment("b", increment("a", zero)); })->evict();
  }
  EXPECT_EQ(device->allocated_bytes(), 0U);
}

}  // namespace
}  // namespace weft::testing
