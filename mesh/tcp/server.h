#pragma once

#include <functional>
#include <memory>
#include <string>

#include "weft/mesh/tcp/socket.h"

namespace weft::detail::process {

/// Accepts connections and answers their requests from a thread of its own, until it is destroyed. A slow or idle
/// connection holds up no other. It knows no protocol: a handler decides what a request is.
class Server {
 public:
  class Connection {
   public:
    virtual ~Connection() = default;

    /// Takes the socket away from the server. The handler should then return Outcome::close.
    virtual Descriptor release() = 0;

    std::string inbox;     ///< What has arrived. The handler erases each request that it has dealt with.
    std::string outbox;    ///< The handler's reply. It is sent in full before the next request is looked at.
    bool trusted = false;  ///< Set by the handler once the other end has shown that it belongs to the job.
  };

  enum class Outcome { answered, needs_more_bytes, close };

  /// Deals with the request at the front of the inbox, on the server's thread. Each connection gets its own copy of the
  /// handler, which can thus keep that connection's state.
  using Handler = std::function<Outcome(Connection&)>;

  struct Limits {
    size_t inbox_bytes = 0;  ///< The server reads no further ahead, and closes a connection whose request is longer.
    size_t untrusted_connections = 256;  ///< Beyond this number, the oldest one is closed to make way.
  };

  /// Throws std::system_error if it can't listen at `address`.
  Server(const Address& address, Limits limits, Handler handler);
  ~Server();

  /// Where it listens, with the port that was taken.
  const Address& address() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace weft::detail::process
