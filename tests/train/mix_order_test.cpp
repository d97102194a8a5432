#include "weft/train/data/mix_order.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "tests/support/errors.h"

namespace weft::testing {

using namespace detail;

namespace {

void expect_within_one_sample(const std::vector<double>& weights, int64_t first) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  MixOrder order(weights);
  order.seek(first);
  while (order.position() < first + 3000) {
    order.next();
    for (size_t set = 0; set < weights.size(); ++set) {
      const double due = weights[set] / total * static_cast<double>(order.position());
      ASSERT_LT(std::abs(static_cast<double>(order.taken()[set]) - due), 1)
          << "set " << set << " at " << order.position();
    }
  }
}

TEST(MixOrder, EverySetIsWithinOneSampleOfItsShareAfterEverySample) {
  expect_within_one_sample({0.7, 0.3}, 0);
  expect_within_one_sample({0.7, 0.3}, 1'000'000'000'003);
  expect_within_one_sample({1, 1, 1}, 1'000'000'000'000);
  std::mt19937 random(1);
  for (size_t sets = 2; sets < 24; ++sets) {
    std::vector<double> weights(sets);
    for (double& weight : weights) weight = static_cast<double>(1 + random() % (random() % 3 == 0 ? 900 : 9)) / 1000;
    expect_within_one_sample(weights, random());
  }
}

TEST(MixOrder, SeekingGoesOnAsWalkingDoes) {
  MixOrder walked({0.5, 0.37, 0.13}), sought({50, 37, 13});
  while (walked.position() < 250) {
    sought.seek(walked.position());
    ASSERT_EQ(sought.next(), walked.next());
    ASSERT_EQ(sought.taken(), walked.taken());
  }
}

TEST(MixOrder, TheOrderNeverChanges) {
  MixOrder order({0.7, 0.3});
  std::string sets;
  while (order.position() < 10) sets += std::to_string(order.next());
  EXPECT_EQ(sets, "0010010001");
}

TEST(MixOrder, AWeightThatWouldNeverBeDrawnIsRefused) {
  for (const double weight : {0.0, -1.0, 1e-9}) EXPECT_TRUE(fails_with({"millionth"}, [&] { MixOrder({1, weight}); }));
}

}  // namespace
}  // namespace weft::testing
