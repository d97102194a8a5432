#include "weft/mesh/agreement.h"

#include <set>

#include "tests/mesh/transports.h"
#include "tests/support/errors.h"
#include "weft/mesh/collective_checks.h"
#include "weft/mesh/collectives.h"
#include "weft/mesh/host_exchange.h"
#include "weft/mesh/step_agreement.h"

namespace weft::testing {

using namespace detail;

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

/// Records `body` on this rank, and checks it against the other ranks'.
void check_recording(const DeviceMesh& mesh, const std::function<void()>& body) {
  CommunicationLog log;
  log.add(mesh.device().recorder().record(body), "the step", 1);
  check_step_agreement(mesh, log);
}

void emit_sum_of(const DeviceMesh& group, int64_t count) {
  const Tensor x = Tensor::empty(group.device(), {count}, DType::f32);
  emit_collective(group, Collective::Kind::all_reduce, {{{x, x, {count}}}});
}

TEST_P(Communicators, ProgramsAreComparedAlongEachAxisBeforeTheyRun) {
  run({{"dp", 2}, {"tp", 2}}, [](const DeviceMesh& mesh) {
    const auto check_counts = [&](int64_t dp_count, int64_t tp_count) {
      check_recording(mesh, [&] {
        emit_sum_of(mesh["dp"], dp_count);
        emit_sum_of(mesh["tp"], tp_count);
      });
    };
    const int by_tp = 8 - 2 * mesh["tp"].rank();
    check_counts(by_tp, 8);
    EXPECT_TRUE(
        fails_with({"over tp=2", "`all_reduce of 8 f32", "`all_reduce of 6 f32"}, [&] { check_counts(8, by_tp); }));
  });
}

TEST(StepAgreement, RanksThatTakeTheAxesInDifferentOrdersAreRefused) {
  launch({{"dp", 3}, {"tp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const bool dp_first = mesh["dp"].rank() == 2 ? mesh["tp"].rank() == 0 : mesh["tp"].rank() == 1;
    EXPECT_TRUE(fails_with({"deadlock", "rank 0 waits over tp=2", "rank 1 waits over dp=3"}, [&] {
      check_recording(mesh, [&] {
        for (const char* axis : {dp_first ? "dp" : "tp", dp_first ? "tp" : "dp"}) emit_sum_of(mesh[axis], 1);
      });
    }));
  });
}

TEST(StepAgreement, SendsMustMeetReceivesOfTheSameContents) {
  launch({{"pp", 2}, {"dp", 2}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const DeviceMesh stages = mesh["pp"];
    const Tensor x = Tensor::zeros(mesh.device(), {4}, DType::f32);
    const auto send = [&](const char* contents) {
      emit_collective(stages, Collective::Kind::send, {{{x, {}, {4}}}}, 1 - stages.rank(), contents);
    };
    const auto receive = [&](const char* contents) {
      emit_collective(stages, Collective::Kind::receive, {{{{}, x, {4}}}}, 1 - stages.rank(), contents);
    };
    check_recording(mesh, [&] { stages.rank() == 0 ? send("rows") : receive("rows"); });
    EXPECT_TRUE(fails_with({"rank 0 sends rows, where rank 2 expects columns"}, [&] {
      check_recording(mesh, [&] { stages.rank() == 0 ? send("rows") : receive("columns"); });
    }));
    EXPECT_TRUE(fails_with({"rank 0 waits to send to rank 2", "rank 2 waits to send to rank 0"}, [&] {
      check_recording(mesh, [&] {
        send("");
        receive("");
      });
    }));
  });
}

}  // namespace
}  // namespace weft::testing
