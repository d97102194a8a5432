#pragma once

#include <list>
#include <map>
#include <string>
#include <thread>

#include "weft/mesh/tcp/socket.h"

namespace weft::process {

/// Serves one job's store from a thread of its own, until destroyed. It closes any connection that breaks the protocol,
/// passes its limits or touches another job's keys; a slow or idle one holds up nobody.
class StoreServer {
 public:
  StoreServer(const Address& address, const std::string& job);
  ~StoreServer();

  /// With the port that was taken.
  Address address() const { return Address::of(listener_); }

 private:
  struct Client {
    Descriptor socket;
    std::string inbox, outbox;
    bool validated = false;
    bool member = false;  ///< It has used one of the job's keys.
  };
  class Request;

  void serve();
  void accept();
  /// Moves bytes and answers whole requests. False if the connection should be closed.
  bool attend(Client& client);
  void answer(Client& client, Request& request);
  void put(std::string_view key, std::string_view value);

  const std::string prefix_;
  const Descriptor listener_;
  const Descriptor stop_;
  std::list<Client> clients_;  ///< Oldest first.
  std::map<std::string, std::string, std::less<>> values_;
  size_t written_bytes_ = 0;
  std::thread thread_;
};

}  // namespace weft::process
