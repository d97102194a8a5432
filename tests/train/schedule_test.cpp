#include "weft/train/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace weft {
namespace {

TEST(Schedule, WarmsUpInALineThenFallsAlongACosine) {
  const LearningRateSchedule schedule{.peak = 2, .warmup = 4, .steps = 14};
  EXPECT_DOUBLE_EQ(schedule.at(1), 0.5);
  EXPECT_DOUBLE_EQ(schedule.at(4), 2);
  EXPECT_DOUBLE_EQ(schedule.at(9), 1.1);
  EXPECT_DOUBLE_EQ(schedule.at(14), 0.2);
  EXPECT_DOUBLE_EQ(schedule.at(99), 0.2);
}

TEST(Schedule, LinearAndWarmupStableDecayFallInALine) {
  using enum LearningRateSchedule::Kind;
  const LearningRateSchedule line{.kind = linear, .peak = 2, .warmup = 4, .steps = 14, .final_fraction = 0};
  const LearningRateSchedule plateau{
      .kind = wsd, .peak = 2, .warmup = 4, .steps = 14, .final_fraction = 0.25, .cooldown = 3};
  for (int step = 1; step <= 20; ++step) {
    EXPECT_NEAR(line.at(step), std::min(step / 2.0, std::max(0.0, (14 - step) / 5.0)), 1e-12) << step;
    EXPECT_NEAR(plateau.at(step), std::min(step / 2.0, std::clamp(0.5 + (14 - step) / 2.0, 0.5, 2.0)), 1e-12) << step;
  }
}

TEST(Schedule, ConstantWithoutWarmUpIsThePeakFromTheFirstStep) {
  const LearningRateSchedule schedule{.kind = LearningRateSchedule::Kind::constant, .peak = 2, .warmup = 0, .steps = 5};
  EXPECT_EQ(schedule.at(1), 2);
  EXPECT_EQ(schedule.at(5), 2);
}

}  // namespace
}  // namespace weft
