#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

#include <filesystem>

#include "tests/support/errors.h"
#include "weft/launch/rendezvous.h"
#include "weft/launch/store/store_protocol.h"
#include "weft/launch/store/store_server.h"

namespace weft::detail::process {
namespace {

using protocol::blob;
using protocol::bytes_of;
using protocol::Opcode;
using testing::fails_with;

void expect_keeps_values(Store& one, Store& other) {
  const std::string binary("a\0b\n", 4), large(1 << 20, 'x');
  EXPECT_FALSE(one.get("some/key"));
  for (const std::string& value : {binary, large, std::string()}) {
    one.set("some/key", value);
    EXPECT_TRUE(other.get("some/key") == value);
  }
  EXPECT_EQ(one.claim("prize", "first"), "first");
  EXPECT_EQ(other.claim("prize", "second"), "first");
  other.erase("prize");
  EXPECT_FALSE(one.await("prize", deadline_after(Seconds(0.01))));
}

TEST(Store, KeepsValuesOverTcpAndUnderALocalName) {
  for (const Address& address : {Address::loopback(), Address::named(unique_name())}) {
    const StoreServer server(address, "job");
    expect_keeps_values(*make_tcp_store(server.address(), "job"), *make_tcp_store(server.address(), "job"));
  }
}

TEST(Store, KeepsValuesInFilesAndRemovesOnlyItsOwn) {
  const std::string folder = ::testing::TempDir() + unique_name();
  const auto store = make_file_store(folder, "job"), neighbour = make_file_store(folder, "../another job");
  neighbour->set("some/key", "theirs");
  expect_keeps_values(*store, *make_file_store(folder, "job"));
  store->discard();
  EXPECT_EQ(neighbour->get("some/key"), "theirs");
  neighbour->discard();
  EXPECT_TRUE(std::filesystem::remove(folder));
  EXPECT_TRUE(
      fails_with({"/dev/null", "WEFT_RENDEZVOUS_DIR"}, [] { make_file_store("/dev/null", "job")->set("a", ""); }));
}

TEST(Store, TurnsAwayAnotherJob) {
  const StoreServer server(Address::loopback(), "ours");
  EXPECT_TRUE(
      fails_with({"another job", "ours", "theirs"}, [&] { make_tcp_store(server.address(), "theirs")->get("a"); }));
}

TEST(Store, ATakenPortIsAnError) {
  const StoreServer first(Address::loopback(), "first");
  EXPECT_TRUE(fails_with({first.address().to_string(), "in use"}, [&] { StoreServer(first.address(), "second"); }));
}

TEST(Store, TellsSilenceFromRefusal) {
  Descriptor silent = Address::loopback().listen();
  const auto store = make_tcp_store(Address::of(silent), "job");
  for (const bool refused : {false, true}) {
    try {
      store->get("key");
      ADD_FAILURE() << "nothing was thrown";
    } catch (const StoreUnreachable& error) {
      EXPECT_EQ(error.refused, refused) << error.what();
    }
    silent = Descriptor();
  }
}

Descriptor connect_and_send(const Address& address, const std::string& bytes) {
  const Deadline deadline = deadline_after(Seconds(10));
  Socket socket(address, deadline);
  socket.write(bytes, deadline);
  return socket.release();
}

bool gets_closed(const Descriptor& socket) {
  pollfd readable{socket.get(), POLLIN};
  char byte = 0;
  return poll(&readable, 1, 10'000) == 1 && recv(socket.get(), &byte, 1, 0) <= 0;
}

TEST(Store, ClosesConnectionsThatBreakItsRules) {
  const StoreServer server(Address::loopback(), "job");
  const std::string greeting = bytes_of(Opcode::validate) + bytes_of(protocol::kMagic), set = bytes_of(Opcode::set);
  const std::string own_key = blob(protocol::key_prefix("job") + "key");
  const std::string requests[] = {"GET / HTTP/1.1\r\n\r\n",
                                  set + own_key + blob("before the greeting"),
                                  greeting + "\xff",
                                  greeting + set + bytes_of(~uint64_t{0}),
                                  greeting + set + own_key + bytes_of(protocol::kMaxValueBytes + 1),
                                  greeting + set + blob(protocol::key_prefix("another job") + "key") + blob("x"),
                                  greeting + set + blob(protocol::kJobKey) + blob("x")};
  for (const std::string& request : requests) EXPECT_TRUE(gets_closed(connect_and_send(server.address(), request)));
  EXPECT_FALSE(make_tcp_store(server.address(), "job")->get("key"));
}

TEST(Store, AnswersRequestsHoweverTheyAreCutUp) {
  const StoreServer server(Address::loopback(), "job");
  const std::string key = blob(protocol::key_prefix("job") + "key"), get = bytes_of(Opcode::get) + key;
  const std::string requests =
      bytes_of(Opcode::validate) + bytes_of(protocol::kMagic) + bytes_of(Opcode::set) + key + blob("value") + get + get;
  const std::string replies = blob("value") + blob("value");
  const Deadline deadline = deadline_after(Seconds(30));
  for (const size_t piece : {size_t{1}, requests.size()}) {
    Socket socket(server.address(), deadline);
    for (size_t at = 0; at < requests.size(); at += piece) socket.write(requests.substr(at, piece), deadline);
    EXPECT_EQ(socket.read(replies.size(), deadline), replies);
  }
}

TEST(Store, IdleConnectionsMakeWayForMembers) {
  const StoreServer server(Address::loopback(), "job");
  const auto early = make_tcp_store(server.address(), "job");
  early->set("key", "value");
  std::vector<Descriptor> idle(300);
  for (Descriptor& socket : idle) socket = connect_and_send(server.address(), bytes_of(Opcode::validate));
  EXPECT_TRUE(gets_closed(idle.front()));
  const Deadline deadline = deadline_after(Seconds(30));
  EXPECT_EQ(early->get("key", deadline), "value");
  EXPECT_EQ(make_tcp_store(server.address(), "job")->get("key", deadline), "value");
}

}  // namespace
}  // namespace weft::detail::process
