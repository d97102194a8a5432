#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>

#include "tests/mesh/exchange.h"
#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/runtime/executable.h"

namespace weft::testing {

using namespace detail;

namespace {

using Ranks = std::vector<int>;

void on_cpu(const MeshShape& shape, const std::function<void(DeviceMesh)>& body) {
  launch(shape, {.device = DeviceKind::cpu}, body);
}

TEST(MeshShape, IsReadWithOrWithoutSpacesAndPrintedBack) {
  const MeshShape shape{{"pp", 1}, {"dp", 12}, {"tp", 2}};
  EXPECT_EQ(parse_mesh_shape("pp=1,dp=12,tp=2"), shape);
  EXPECT_EQ(parse_mesh_shape(" pp = 1, dp=12 ,tp=2\r\n"), shape);
  EXPECT_EQ(to_string(shape), "pp=1,dp=12,tp=2");
  EXPECT_EQ(rank_count(shape), 24);
}

TEST(MeshShape, MistakesAreNamed) {
  const std::pair<const char*, const char*> mistakes[] = {{"", "name=size"},
                                                          {"2x2", "name=size"},
                                                          {"dp=2,", "name=size"},
                                                          {"=2", "name=size"},
                                                          {"dp=", "whole number"},
                                                          {"dp=2.5", "not \"2.5\""},
                                                          {"dp=2 tp=2", "not \"2 tp=2\""},
                                                          {"dp=99999999999999999999", "from 1 to 1048576"},
                                                          {"dp=0", "at least 1, not 0"},
                                                          {"dp=-1", "at least 1, not -1"},
                                                          {"dp=2,tp=2,dp=2", "\"dp\" appears twice"},
                                                          {"a=65536,b=65536", "limit of 1048576 ranks"},
                                                          {"a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1", "at most 8 axes"}};
  for (const auto& mistake : mistakes) {
    EXPECT_TRUE(fails_with({mistake.second}, [&] { parse_mesh_shape(mistake.first); })) << mistake.first;
  }
}

TEST(DeviceMesh, RanksAreRowMajorAndSlicesHoldThisRank) {
  on_cpu({{"pp", 2}, {"dp", 3}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    if (mesh.rank() != 9) return;
    EXPECT_EQ(mesh["pp"].ranks(), (Ranks{3, 9}));
    EXPECT_EQ(mesh["dp"].ranks(), (Ranks{7, 9, 11}));
    EXPECT_EQ(mesh["tp"].ranks(), (Ranks{8, 9}));
    EXPECT_EQ(mesh["dp"].rank(), 1);

    const DeviceMesh turned = mesh.slice({"tp", "pp"});
    EXPECT_EQ(turned.shape(), (MeshShape{{"tp", 2}, {"pp", 2}}));
    EXPECT_EQ(turned.ranks(), (Ranks{2, 8, 3, 9}));
    EXPECT_EQ(turned["pp"].ranks(), (Ranks{3, 9}));
    EXPECT_FALSE(turned.has_axis("dp"));

    const DeviceMesh flat = turned.flatten("both");
    EXPECT_EQ(flat.shape(), (MeshShape{{"both", 4}}));
    EXPECT_EQ(flat["both"].ranks(), turned.ranks());
    EXPECT_EQ(flat.rank(), 3);
    EXPECT_EQ(flat.root_axes(0), (Ranks{2, 0}));
    EXPECT_EQ(flat.root().shape(), mesh.shape());
    EXPECT_EQ(flat.root_axis(1).ranks(), mesh["dp"].ranks());
    EXPECT_TRUE(flat.shares_root_with(mesh));
  });
}

TEST(DeviceMesh, ASliceOfUnknownOrRepeatedAxesIsAnError) {
  on_cpu({{"dp", 1}, {"tp", 1}}, [](const DeviceMesh& mesh) {
    EXPECT_TRUE(fails_with({"dp=1,tp=1", "no axis \"pp\""}, [&] { mesh["pp"]; }));
    EXPECT_TRUE(fails_with({"no axis \"tp\""}, [&] { mesh["dp"]["tp"]; }));
    EXPECT_TRUE(fails_with({"\"dp\" is named twice"}, [&] { mesh.slice({"dp", "tp", "dp"}); }));
  });
}

WEFT_DEVICE_SUITE(MeshLayouts);

/// The ranks that differ from `rank` only along `outer` and `inner`, which may be the same axis.
Ranks ranks_along(const MeshShape& shape, int rank, int outer, int inner) {
  Ranks coordinates(shape.size()), ranks;
  for (size_t axis = shape.size(); axis-- > 0; rank /= shape[axis].size) coordinates[axis] = rank % shape[axis].size;
  for (int i = 0; i < shape[outer].size; ++i) {
    for (int j = 0; j < (inner == outer ? 1 : shape[inner].size); ++j) {
      coordinates[inner] = j;
      coordinates[outer] = i;
      int member = 0;
      for (size_t axis = 0; axis < shape.size(); ++axis) member = member * shape[axis].size + coordinates[axis];
      ranks.push_back(member);
    }
  }
  return ranks;
}

TEST_P(MeshLayouts, EveryAxisAndPairOfAxesGathersItsOwnRanksInOrder) {
  for (const char* text : {"a=3", "a=2,b=3", "a=2,b=1,c=2", "a=2,b=2,c=2,d=2"}) {
    const MeshShape shape = parse_mesh_shape(text);
    on_mesh(shape, [&](const DeviceMesh& mesh) {
      for (int pair = 0; pair < mesh.ndim() * mesh.ndim(); ++pair) {
        const int outer = pair / mesh.ndim(), inner = pair % mesh.ndim();
        const DeviceMesh part = outer == inner ? mesh[shape[outer].name]
                                               : mesh.slice({shape[outer].name, shape[inner].name}).flatten("pair");
        const Ranks expected = ranks_along(shape, mesh.rank(), outer, inner);
        const Tensor gathered = tensor_of(mesh, Floats(part.size()));
        emit_one(part, Kind::all_gather,
                 {tensor_of(mesh, {static_cast<float>(mesh.rank())}), gathered, std::vector<int64_t>(part.size(), 1)});
        EXPECT_EQ(gathered.values(), Floats(expected.begin(), expected.end())) << text << ", pair " << pair;
        EXPECT_EQ(part.ranks(), expected);
        EXPECT_EQ(expected[part.rank()], mesh.rank());
      }
    });
  }
}

TEST(Collectives, AreNamedByAxisKnowTheirCommunicatorAndVanishOnOneRank) {
  on_cpu({{"pp", 1}, {"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    const Tensor tensor = tensor_of(mesh, {1});
    const Program program = mesh.device().recorder().record([&] {
      const ContextGuard scope(mesh.device().recorder(), "head");
      for (const DeviceMesh& part : {mesh["pp"], mesh["dp"], mesh.slice({"pp", "dp"}), mesh["tp"]}) {
        all_reduce(part, tensor);
      }
    });
    ASSERT_EQ(to_string(program), "all_reduce(dp) in head\nall_reduce(pp,dp) in head\nall_reduce(tp) in head\n");
    EXPECT_EQ(program[0].communication()->communicator, program[1].communication()->communicator);
    EXPECT_NE(program[0].communication()->communicator, program[2].communication()->communicator);
  });
}

TEST(Collectives, ACallAndItsDuplicateCanBeInFlightTogetherAndFinishInAnyOrder) {
  on_cpu({{"dp", 2}}, [](const DeviceMesh& mesh) {
    const Tensor first = tensor_of(mesh, {1}), second = tensor_of(mesh, {10});
    const auto call = mesh.device().recorder().record([&] { all_reduce(mesh, first); })[0].action.collective;
    const auto duplicate = call->duplicate();
    call->start(std::vector{first.view(), first.view()});
    duplicate->start(std::vector{second.view(), second.view()});
    duplicate->wait();
    call->wait();
    EXPECT_EQ(first.values(), Floats{2});
    EXPECT_EQ(second.values(), Floats{20});
  });
}

TEST(Collectives, AllocateNothingAfterTheFirstReplay) {
  on_cpu({{"dp", 3}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    const Tensor piece = tensor_of(mesh, Floats(4)), whole = tensor_of(mesh, Floats(12));
    const Tensor other = tensor_of(mesh, Floats(5));
    Executable step(mesh.device(), mesh.device().recorder().record([&] {
      const ContextGuard scope(mesh.device().recorder(), "a label too long to fit inside a string");
      {
        const ContextGuard late(mesh.device().recorder(), Overlap::defer);
        all_reduce(mesh["dp"], other);
      }
      emit_one(mesh["dp"], Kind::all_gather, {piece, whole, {4, 4, 4}});
      emit_one(mesh["tp"], mesh["tp"].rank() == 0 ? Kind::send : Kind::receive, {piece, piece, {4}},
               1 - mesh["tp"].rank());
    }));
    step.run();
    const int64_t before = allocations_so_far();
    for (int i = 0; i < 50; ++i) step.run();
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST(Launch, RethrowsTheFailingRanksOwnException) {
  const auto body = [](const DeviceMesh& mesh) {
    if (mesh.rank() == 2) throw std::out_of_range("index 7");
    all_reduce(mesh, tensor_of(mesh, {1}));
  };
  EXPECT_THROW(on_cpu({{"dp", 4}}, body), std::out_of_range);
}

TEST(Launch, FailsIfARankAbandonsACollectiveAndCarriesOn) {
  EXPECT_TRUE(fails_with({"rank 0", "never waited"}, [] {
    on_cpu({{"dp", 2}}, [](const DeviceMesh& mesh) {
      if (mesh.rank() == 1) return;
      const Tensor tensor = tensor_of(mesh, {1});
      const Collective collective = in_place(Kind::all_reduce, tensor);
      mesh.communicator().start(collective);
      mesh.communicator().abandon();
    });
  }));
}

TEST(Launch, RefusesBadShapesAndOptionsBeforeAnyRankRuns) {
  const auto never = [](const DeviceMesh& /*mesh*/) { ADD_FAILURE(); };
  EXPECT_TRUE(fails_with({"at least 1"}, [&] { launch({{"dp", 0}}, never); }));
  EXPECT_TRUE(fails_with({"1000 ranks", "at most 256"}, [&] { launch({{"dp", 1000}}, never); }));
  EXPECT_TRUE(fails_with({"timeout"}, [&] { launch({{"dp", 2}}, {.timeout = std::chrono::seconds(0)}, never); }));
  const EmulatedGpus none(0);
  if (gpu_count() > 0) return;
  EXPECT_TRUE(
      fails_with({"no GPU", "--device cpu"}, [&] { launch({{"dp", 2}}, {.device = DeviceKind::cuda}, never); }));
}

TEST(Launch, TakesAnEmptyShapeAsOneRankAndAnInfiniteTimeoutAsNone) {
  std::atomic<int> ranks = 0;
  on_cpu({}, [&](const DeviceMesh& mesh) { ranks += mesh.size(); });
  EXPECT_EQ(ranks, 1);
  const std::chrono::duration<double> forever(std::numeric_limits<double>::infinity());
  launch({{"dp", 2}}, {.device = DeviceKind::cpu, .timeout = forever},
         [](const DeviceMesh& mesh) { EXPECT_GT(mesh.deadline(), Deadline::clock::now() + std::chrono::years(1)); });
}

}  // namespace
}  // namespace weft::testing
