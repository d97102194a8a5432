#include "weft/train/io/claim.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace weft::testing {

using namespace detail;

namespace {

TEST(Claim, HoldsAPathUnderAnyOfItsNamesAndLeavesNothingBehind) {
  const Scratch scratch;
  {
    const Claim held(scratch / "new/logs/file", Claim::Kind::file);
    std::filesystem::create_directory_symlink("new/logs", scratch / "link");
    EXPECT_TRUE(fails_with({"another job", "link/file"}, [&] { Claim(scratch / "link/file", Claim::Kind::file); }));
    const Claim neighbour(scratch / "link/other", Claim::Kind::file);
  }
  EXPECT_THAT(list_folder(scratch.path()), ::testing::ElementsAre("link"));
}

TEST(Claim, AHolderOnAnotherHostIsKnownByItsHeartbeat) {
  const Scratch scratch;
  const std::string lock = scratch.write(Claim::kLockName, "another-host 1 1\n");
  const std::jthread holder([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      std::filesystem::last_write_time(lock, std::filesystem::file_time_type::clock::now());
    }
  });
  EXPECT_TRUE(fails_with({"another job"}, [&] { Claim(scratch.path(), Claim::Kind::folder); }));
}

TEST(Claim, ANewcomerOnAnotherHostThatHasJustMadeTheLockFileKeepsIt) {
  const Scratch scratch;
  const std::string lock = scratch.write(Claim::kLockName, "");
  const std::jthread rival([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::fstream(lock, std::ios::in | std::ios::out) << "another-host 1 1\n";
    }
  });
  EXPECT_TRUE(fails_with({"another job"}, [&] { Claim(scratch.path(), Claim::Kind::folder); }));
}

}  // namespace
}  // namespace weft::testing
