#include "weft/launch/rendezvous.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/support/errors.h"
#include "weft/launch/store/store_server.h"

namespace weft::detail::process {
namespace {

using testing::fails_with;

/// Ranks are threads, and the store keeps all keys from one attempt to the next, as torchrun's does.
class Meeting : public ::testing::Test {
 protected:
  ~Meeting() override {
    store->discard();
    rmdir(folder.c_str());
  }

  std::future<Roster> arrive(int rank, int size, const std::string& host, double timeout = 30) {
    return std::async(std::launch::async, [=, this] {
      return rendezvous(*store, {.rank = rank, .world_size = size, .one_host = true}, {host}, Seconds(timeout));
    });
  }

  const std::string folder = ::testing::TempDir() + unique_name();
  std::unique_ptr<Store> store = make_file_store(folder, "job");
};

TEST_F(Meeting, ANewAttemptReadsNothingFromTheLast) {
  std::string last_prefix;
  for (const int early : {0, 1, 0}) {
    const std::string host = unique_name();
    auto first = arrive(early, 2, host);
    EXPECT_EQ(first.wait_for(Seconds(0.05)), std::future_status::timeout);
    const Roster one = arrive(1 - early, 2, host).get(), other = first.get();
    EXPECT_EQ(one.prefix, other.prefix);
    EXPECT_NE(one.prefix, std::exchange(last_prefix, one.prefix));
    for (const Roster& roster : {one, other}) {
      ASSERT_EQ(roster.members.size(), 2);
      for (const Member& member : roster.members) EXPECT_EQ(member.host, host);
    }
  }
}

TEST_F(Meeting, RanksDealtOutInTurnAreGroupedByHost) {
  std::future<Roster> rosters[] = {arrive(0, 4, "z"), arrive(1, 4, "a"), arrive(2, 4, "z"), arrive(3, 4, "a")};
  for (int dealt = 0; const int rank : {0, 2, 1, 3}) {
    const Roster roster = rosters[dealt++].get();
    EXPECT_EQ(roster.rank, rank);
    EXPECT_EQ(roster.members[1].host, "z");
    EXPECT_EQ(roster.members[2].host, "a");
  }
}

TEST_F(Meeting, RanksThatNeverArriveAreNamedToAll) {
  for (const int impatient : {0, 1}) {
    auto first = arrive(0, 5, "a", impatient == 0 ? 1 : 1.2), second = arrive(1, 5, "a", impatient == 1 ? 1 : 30);
    EXPECT_TRUE(fails_with({"ranks 2-4 of 5 never arrived"}, [&] { first.get(); }));
    EXPECT_TRUE(fails_with({"ranks 2-4 of 5 never arrived"}, [&] { second.get(); }));
  }
  EXPECT_TRUE(fails_with({"rank 0 of 2 never arrived"}, [&] { arrive(1, 2, "a", 0.1).get(); }));
}

TEST_F(Meeting, ARankCanBeTakenOnlyOnce) {
  const StoreServer server(Address::loopback(), "job");
  store = make_tcp_store(server.address(), "job");
  auto first = arrive(0, 2, "a");
  arrive(1, 2, "b").get();
  first.get();
  EXPECT_TRUE(fails_with({"rank 1", "taken", "on b"}, [&] { arrive(1, 2, "c").get(); }));
}

}  // namespace
}  // namespace weft::detail::process
