#include "weft/mesh/agreement.h"

#include "tests/mesh/transports.h"
#include "tests/support/errors.h"
#include "weft/mesh/collectives.h"
#include "weft/runtime/recorder.h"

namespace weft::testing {
namespace {

TEST_P(Communicators, TextsThatDifferGiveEveryRankTheFirstDifferingLines) {
  run({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    check_same_on_all_ranks(mesh, "nothing", "");
    check_same_on_all_ranks(mesh["tp"], "the row", std::to_string(mesh["dp"].rank()));
    EXPECT_TRUE(fails_with({"about the options: rank 0 has `lr 1`, but rank 2 has `lr 10`"}, [&] {
      check_same_on_all_ranks(mesh, "the options", mesh.rank() < 2 ? "seed 0\nlr 1\nclip 1" : "seed 0\nlr 10\nclip 2");
    }));
    const std::string shorter = fmt::format("rank {} has nothing more", mesh["tp"].rank());
    EXPECT_TRUE(fails_with({shorter, "has `b`"}, [&] {
      check_same_on_all_ranks(mesh["dp"], "the list", mesh["dp"].rank() == 0 ? "a\n" : "a\nb\n");
    }));
  });
}

TEST_P(Communicators, ProgramsAreComparedAlongEachAxisBeforeTheyRun) {
  run({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    const Tensor x = Tensor::zeros(mesh.device(), {8}, DType::f32);
    const auto record = [&](int64_t dp_count, int64_t tp_count) {
      return mesh.device().recorder().record([&] {
        emit_collective(mesh["dp"], Collective::Kind::all_reduce, std::array{TensorTransfer{x, x, {dp_count}}});
        emit_collective(mesh["tp"], Collective::Kind::all_reduce, std::array{TensorTransfer{x, x, {tp_count}}});
      });
    };
    EXPECT_EQ(list_collectives(record(8, 6), mesh["tp"]), "all_reduce of 6 f32\n");
    const int by_tp = 8 - 2 * mesh["tp"].rank();
    check_same_collectives(mesh, record(by_tp, 8));
    EXPECT_TRUE(fails_with({"over tp=2", "`all_reduce of 8 f32`", "`all_reduce of 6 f32`"},
                           [&] { check_same_collectives(mesh, record(8, by_tp)); }));
  });
}

}  // namespace
}  // namespace weft::testing
