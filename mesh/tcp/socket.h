#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weft/mesh/tcp/descriptor.h"

namespace weft::process {

/// Where a stream socket listens: an IPv4 or IPv6 address and a port, or a name that only this host can see.
class Address {
 public:
  Address() = default;

  /// Of a host name or a numeric address. IPv4 is preferred, so that all hosts choose alike.
  static std::optional<Address> resolve(const std::string& host, int port = 0);
  static Address loopback(int port = 0) { return *resolve("127.0.0.1", port); }
  /// In Linux's abstract namespace: it needs no port, and leaves no file behind.
  static Address named(std::string_view name);
  /// The one that `socket` is bound to.
  static Address of(const Descriptor& socket);
  /// That of a network interface, such as "eth0". Throws if there is none.
  static Address of_interface(const std::string& name);
  /// The IPv4 addresses of this host's connected interfaces, without loopback.
  static std::vector<Address> outward();

  /// This host's address on the interface that routes to this one. Sends nothing.
  Address route() const;

  bool is_on_this_host_only() const;
  /// Numeric, without the port.
  std::string host() const;
  int port() const;
  std::string to_string() const;

  /// A non-blocking socket that listens here. Port 0 takes any free port.
  Descriptor listen() const;
  /// A non-blocking socket that is connecting here, or none, with errno set.
  Descriptor connect() const;

 private:
  Address(const sockaddr* address, socklen_t size);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  int family() const { return storage_.ss_family; }

  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

std::string host_name();

}  // namespace weft::process
