#include "weft/mesh/agreement.h"

#include <set>

#include "tests/mesh/transports.h"
#include "tests/support/errors.h"
#include "weft/mesh/collective_checks.h"
#include "weft/mesh/collectives.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/recorder.h"

namespace weft::testing {
namespace {

TEST(Fingerprint, DependsOnAllThatRanksMustAgreeOnAndOnNothingElse) {
  using Kind = Collective::Kind;
  const Transfer four{.counts = {4}}, five{.counts = {5}};
  const std::vector<Collective> different{{Kind::all_reduce},
                                          {Kind::all_reduce, {four}},
                                          {Kind::all_reduce, {five}},
                                          {Kind::all_reduce, {four, five}},
                                          {Kind::all_reduce, {five, four}},
                                          {Kind::all_reduce, {{.dtype = DType::bf16, .counts = {4}}}},
                                          {Kind::all_reduce, {four}, 0, "a label"},
                                          {Kind::broadcast, {four}, 0},
                                          {Kind::broadcast, {four}, 1},
                                          {Kind::send, {four}},
                                          {Kind::send, {five}}};
  std::set<uint64_t> fingerprints;
  for (const Collective& collective : different) fingerprints.insert(fingerprint(collective));
  EXPECT_EQ(fingerprints.size(), different.size());

  EXPECT_EQ(fingerprint({Kind::send, {four}, 1, "stage 0"}), fingerprint({Kind::receive, {four}, 0, "stage 1"}));
  EXPECT_EQ(fingerprint({Kind::all_reduce, {four}}),
            fingerprint({Kind::all_reduce, {{.input = &four, .counts = {4}}}}));
}

TEST_P(Communicators, HostBytesOfAnyLengthReachAllRanksOrTheFirst) {
  const std::vector<std::string> bytes{"abcde", "", std::string("\0x\0", 3), std::string(1001, 'z')};
  run(4, [&](const DeviceMesh& mesh) {
    EXPECT_EQ(all_gather_text(mesh, bytes[mesh.rank()], "texts"), bytes);
    EXPECT_EQ(all_gather_values(mesh, static_cast<int16_t>(-mesh.rank()), "values"),
              (std::vector<int16_t>{0, -1, -2, -3}));
    std::vector<std::string> taken;
    gather_bytes(mesh, bytes[mesh.rank()], [&](const std::string& one) { taken.push_back(one); });
    EXPECT_EQ(taken, mesh.rank() == 0 ? bytes : std::vector<std::string>());
  });
}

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
