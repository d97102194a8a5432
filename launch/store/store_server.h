#pragma once

#include <map>
#include <optional>
#include <string>

#include "weft/mesh/tcp/server.h"

namespace weft::detail::process {

/// Serves one job's store from a thread of its own, until destroyed. It closes any connection that breaks the protocol,
/// passes its limits or touches another job's keys; a slow or idle one holds up nobody.
class StoreServer {
 public:
  StoreServer(const Address& address, const std::string& job);

  /// Where it listens, with the port that was taken.
  const Address& address() const { return server_->address(); }

 private:
  class Request;

  /// Answers the request at the front of the inbox. `validated` is whether this connection has sent its first request.
  Server::Outcome serve(Server::Connection& connection, bool& validated);
  /// Carries out `request`, and returns the reply, which may be empty.
  std::string answer(Request& request, bool& validated);
  void put(std::string_view key, std::string_view value);

  const std::string prefix_;
  std::map<std::string, std::string, std::less<>> values_;
  size_t written_bytes_ = 0;
  std::optional<Server> server_;  ///< Last, so that its thread ends before the rest is destroyed.
};

}  // namespace weft::detail::process
