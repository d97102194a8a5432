#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "weft/mesh/tcp/descriptor.h"
#include "weft/mesh/tcp/waiting.h"

// Addresses and client sockets, on Asio. Only socket.cpp and server.cpp include Asio, since it is slow to compile.

namespace weft::detail::process {

/// Where a stream socket listens: an IPv4 or IPv6 address and a port, or a name that only this host can see.
class Address {
 public:
  Address() = default;
  Address(std::string numeric_host, int port) : host_(std::move(numeric_host)), port_(port) {}

  /// Looks up a host name or a numeric address. IPv4 is preferred, so that all hosts choose alike.
  static std::optional<Address> resolve(const std::string& host, int port = 0);
  static Address loopback(int port = 0) { return {"127.0.0.1", port}; }
  /// A name in Linux's abstract socket namespace: it needs no port, and leaves no file behind.
  static Address named(const std::string& name) { return {'@' + name, 0}; }
  /// The address that `socket` is bound to.
  static Address of(const Descriptor& socket);
  /// The address of the first of these network interfaces, such as "eth0", that has one. Throws if none has.
  static Address of_interface(const std::vector<std::string>& choices);
  /// The IPv4 addresses of this host's connected interfaces, without loopback.
  static std::vector<Address> outward();

  /// This host's own address on the interface through which it reaches this address. Sends nothing.
  Address route() const;

  bool is_named() const { return host_.starts_with("@"); }
  bool is_on_this_host_only() const;
  /// The numeric address, without the port.
  const std::string& host() const { return host_; }
  int port() const { return port_; }
  std::string to_string() const;

  /// Returns a non-blocking socket that listens here, or throws std::system_error. Port 0 takes any free port.
  Descriptor listen() const;

 private:
  std::string host_;
  int port_ = 0;
};

/// A connection whose calls block until they are done or their deadline has passed. They throw std::system_error, with
/// ETIMEDOUT for the deadline and ECONNRESET if the other end has closed. After an error it is of no further use.
class Socket {
 public:
  Socket(const Address& address, Deadline deadline);
  ~Socket();

  void write(std::string_view bytes, Deadline deadline);
  std::string read(size_t size, Deadline deadline);

  /// Hands the connection over to the caller.
  Descriptor release();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string host_name();

}  // namespace weft::detail::process
