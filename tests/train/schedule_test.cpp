#include "weft/train/schedule.h"

#include <gtest/gtest.h>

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

TEST(Schedule, ConstantWithoutWarmUpIsThePeakFromTheFirstStep) {
  const LearningRateSchedule schedule{.kind = LearningRateSchedule::Kind::constant, .peak = 2, .warmup = 0, .steps = 5};
  EXPECT_EQ(schedule.at(1), 2);
  EXPECT_EQ(schedule.at(5), 2);
}

}  // namespace
}  // namespace weft
