#include "weft/train/data/token_loader.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/scratch.h"

namespace weft::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;

WEFT_DEVICE_SUITE(Loader);

/// The tokens 0, 1, 2 and so on.
TokenStream counting_stream(const Scratch& scratch, int size) {
  std::vector<uint16_t> tokens(size);
  std::iota(tokens.begin(), tokens.end(), 0);
  return {{scratch.write("tokens.bin", bytes_of(tokens))}, {.headerless = TokenType{2}}};
}

std::vector<float> whole(const DTensor& tensor) { return tensor.full_tensor().values(); }

TEST_P(Loader, SamplesInSequenceShareAnEndAndWrapAround) {
  const Scratch scratch;
  const TokenStream stream = counting_stream(scratch, 8);
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh, {.batch = 2, .seq = 2, .shuffle = false});
    EXPECT_THAT(whole(loader.next().tokens), ElementsAre(0, 1, 2, 3));
    const Batch& batch = loader.next();
    EXPECT_THAT(whole(batch.tokens), ElementsAre(4, 5, 0, 1));
    EXPECT_THAT(whole(batch.targets), ElementsAre(5, 6, 1, 2));
  });
}

TEST_P(Loader, EachSetOfAMixGoesThroughItsOwnSamples) {
  const Scratch scratch;
  const TokenStream other({scratch.write("other.bin", bytes_of<uint16_t>({50, 51, 52}))}, {.headerless = TokenType{2}});
  const std::vector<WeightedStream> mix{{counting_stream(scratch, 9), 2}, {other, 1}};
  on_mesh({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(mix, mesh, {.batch = 9, .seq = 1, .shuffle = false});
    EXPECT_THAT(whole(loader.next().tokens), ElementsAre(0, 1, 50, 2, 3, 51, 4, 5, 50));
    EXPECT_THAT(loader.taken(), ElementsAre(6, 3));
    loader.set_taken({1, 0});
    EXPECT_THAT(whole(loader.next().tokens), ElementsAre(1, 2, 50, 3, 4, 51, 5, 6, 50));
  });
}

TEST_P(Loader, TensorParallelPeersReadTheSameSamplesAndDataParallelRanksOthers) {
  const Scratch scratch;
  const TokenStream stream = counting_stream(scratch, 9);
  on_mesh({{"dp", 2}, {"tp", 2}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh["dp"], {.batch = 8, .seq = 1, .shuffle = false});
    const float first = 4.0F * static_cast<float>(mesh["dp"].rank());
    EXPECT_THAT(loader.next().tokens.to_local().values(), ElementsAre(first, first + 1, first + 2, first + 3));
  });
}

TEST_P(Loader, TheShuffledOrderDependsOnThePositionAndNotOnTheMeshOrTheBatch) {
  const Scratch scratch;
  const TokenStream stream = counting_stream(scratch, 21);
  std::vector<float> order;
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    order = whole(TokenLoader(stream, mesh, {.batch = 40, .seq = 1, .seed = 3}).next().tokens);
  });
  const std::vector first_epoch(order.begin(), order.begin() + 20), second_epoch(order.begin() + 20, order.end());
  EXPECT_THAT(second_epoch, UnorderedElementsAreArray(first_epoch));
  EXPECT_NE(second_epoch, first_epoch);

  on_mesh({{"replicate", 2}, {"dp", 3}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh, {.batch = 5, .seq = 1, .seed = 3});
    loader.seek(18);
    EXPECT_EQ(whole(loader.next().tokens), std::vector(order.begin() + 18, order.begin() + 23));
    EXPECT_EQ(loader.position(), 23);
  });
}

TEST(LoaderOnTheCpu, AllocatesNothingForABatch) {
  const Scratch scratch;
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(counting_stream(scratch, 50), mesh, {.batch = 4, .seq = 8});
    const int64_t before = allocations_so_far();
    for (int step = 0; step < 3; ++step) loader.next();
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST_P(Loader, ALoopTakesEachSampleOnceAndTheLastBatchIsShort) {
  const Scratch scratch;
  const TokenStream stream = counting_stream(scratch, 6);
  on_mesh({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    std::vector<std::vector<float>> targets;
    for (const Batch& batch : TokenLoader(stream, mesh, {.batch = 4, .seq = 1, .shuffle = false})) {
      targets.push_back(whole(batch.targets));
    }
    EXPECT_THAT(targets, ElementsAre(ElementsAre(1, 2, 3, 4), ElementsAre(5)));
  });
}

}  // namespace
}  // namespace weft::testing
