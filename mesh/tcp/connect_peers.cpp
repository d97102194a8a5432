#include "weft/mesh/tcp/connect_peers.h"

#include <mutex>
#include <random>
#include <sstream>
#include <system_error>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/tcp/server.h"
#include "weft/runtime/error.h"

// Each rank connects to those below it, and accepts connections from those above it.

namespace weft::detail::process {
namespace {

/// The first bytes on a connection, from the rank that made it.
struct Introduction {
  /// A random number that the listening rank shared along with its address. It tells a peer from a stray connection.
  uint64_t token = 0;
  int64_t rank = 0;
};

class PeerListener {
 public:
  PeerListener(int rank, int size, const std::string& host)
      : rank_(rank),
        sockets_(size),
        server_({host, 0},
                {.inbox_bytes = sizeof(Introduction),
                 .untrusted_connections = Server::Limits().untrusted_connections + size},
                [this](Server::Connection& connection) { return admit(connection); }) {}

  /// What `connect_to` needs to know.
  std::string invitation() const {
    return fmt::format("{} {} {}", server_.address().host(), server_.address().port(), token_);
  }

  /// The higher ranks that have not connected yet.
  std::vector<int> missing_ranks() {
    const std::lock_guard lock(mutex_);
    std::vector<int> missing;
    for (int peer = rank_ + 1; peer < std::ssize(sockets_); ++peer) {
      if (!sockets_[peer]) missing.push_back(peer);
    }
    return missing;
  }

  std::vector<Descriptor> take_sockets() {
    const std::lock_guard lock(mutex_);
    return std::exchange(sockets_, {});
  }

 private:
  Server::Outcome admit(Server::Connection& connection) {
    Introduction introduction;
    if (connection.inbox.size() < sizeof introduction) return Server::Outcome::needs_more_bytes;
    connection.inbox.copy(reinterpret_cast<char*>(&introduction), sizeof introduction);
    const auto [token, peer] = introduction;
    const std::lock_guard lock(mutex_);
    if (token == token_ && peer > rank_ && peer < std::ssize(sockets_) && !sockets_[peer]) {
      sockets_[peer] = connection.release();
    }
    return Server::Outcome::close;
  }

  static uint64_t random_token() {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }

  const int rank_;
  const uint64_t token_ = random_token();
  std::mutex mutex_;
  std::vector<Descriptor> sockets_;
  Server server_;
};

Descriptor connect_to(int peer, const std::string& invitation, int rank, const std::string& own_host,
                      Deadline deadline) {
  std::string host;
  int port = 0;
  Introduction introduction{.rank = rank};
  std::istringstream(invitation) >> host >> port >> introduction.token;
  try {
    Socket socket({host, port}, deadline);
    socket.write({reinterpret_cast<const char*>(&introduction), sizeof introduction}, deadline);
    return socket.release();
  } catch (const std::system_error& error) {
    fail(
        "rank {}, at {}, can't connect to rank {} at {}: {}. Hosts must reach each other on all ports; "
        "GLOO_SOCKET_IFNAME chooses the interface.",
        rank, own_host, peer, Address(host, port).to_string(), error.code().message());
  }
}

}  // namespace

std::vector<Descriptor> connect_peers(const Job& job, int rank, const std::string& host, const ShareText& share,
                                      Deadline deadline) {
  std::optional<PeerListener> listener;
  try {
    listener.emplace(rank, job.size(), host);
  } catch (const std::system_error& error) {
    fail("rank {} can't listen on {}: {}. GLOO_SOCKET_IFNAME chooses the interface.", rank, host,
         error.code().message());
  }
  const std::vector<std::string> invitations = share(listener->invitation());

  std::vector<Descriptor> to_lower_ranks(rank);
  for (int peer = 0; peer < rank; ++peer) {
    job.check();
    to_lower_ranks[peer] = connect_to(peer, invitations[peer], rank, host, deadline);
  }
  std::vector<int> missing;
  const Deadline start = now();
  retry_until(deadline, [&] {
    job.check();
    missing = listener->missing_ranks();
    job.patience().warn(rank, now() - start, [&] { return missing; }, [] { return "connecting"; });
    return missing.empty();
  });
  check(missing.empty(), "{}", describe_timeout(rank, missing, "connecting"));

  std::vector<Descriptor> sockets = listener->take_sockets();
  std::ranges::move(to_lower_ranks, sockets.begin());
  return sockets;
}

}  // namespace weft::detail::process
