#include "weft/mesh/tcp/socket.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/host_name.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/udp.hpp>
#include <asio/local/stream_protocol.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>
#include <cerrno>
#include <cstring>
#include <set>
#include <system_error>

#include "weft/runtime/error.h"

namespace weft::detail::process {
namespace {

using Stream = asio::generic::stream_protocol;

[[noreturn]] void throw_errno(int cause) { throw std::system_error(cause, std::generic_category()); }

Stream::endpoint endpoint_of(const Address& address) {
  if (address.is_named()) return asio::local::stream_protocol::endpoint('\0' + address.host().substr(1));
  return asio::ip::tcp::endpoint(asio::ip::make_address(address.host()), address.port());
}

/// `address` is of IPv4 or IPv6.
Address ip_address_of(const sockaddr* address) {
  asio::ip::tcp::endpoint endpoint;
  std::memcpy(endpoint.data(), address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  return {endpoint.address().to_string(), endpoint.port()};
}

/// Opens a socket or an acceptor. Asio's own `open` would let child processes inherit it, and keep it open.
template <class AsioSocket>
void open_for(AsioSocket& socket, const Address& address) {
  const Stream protocol = endpoint_of(address).protocol();
  const int handle = ::socket(protocol.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (handle < 0) throw_errno(errno);
  socket.assign(protocol, handle);
  if (address.is_named()) return;
  // Accepted sockets inherit these. The first sends short messages at once, and the second lets a job use a port that
  // another has just left.
  socket.set_option(asio::ip::tcp::no_delay(true));
  socket.set_option(asio::socket_base::reuse_address(true));
}

std::shared_ptr<ifaddrs> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail("can't list the network interfaces: {}.", std::strerror(errno));
  return {first, freeifaddrs};
}

}  // namespace

std::optional<Address> Address::resolve(const std::string& host, int port) {
  if (host.empty()) return std::nullopt;
  asio::io_context io;
  asio::ip::tcp::resolver resolver(io);
  for (const auto protocol : {asio::ip::tcp::v4(), asio::ip::tcp::v6()}) {
    std::error_code error;
    const auto found = resolver.resolve(protocol, host, "0", asio::ip::tcp::resolver::numeric_service, error);
    if (!found.empty()) return Address(found.begin()->endpoint().address().to_string(), port);
  }
  return std::nullopt;
}

Address Address::of(const Descriptor& socket) {
  Stream::endpoint endpoint;
  auto size = static_cast<socklen_t>(endpoint.capacity());
  if (getsockname(socket.get(), endpoint.data(), &size) != 0) throw_errno(errno);
  if (endpoint.data()->sa_family != AF_UNIX) return ip_address_of(endpoint.data());
  const char* path = reinterpret_cast<const sockaddr_un*>(endpoint.data())->sun_path;
  return named({path + 1, size - offsetof(sockaddr_un, sun_path) - 1});
}

Address Address::of_interface(const std::vector<std::string>& choices) {
  const auto interfaces = list_interfaces();
  std::set<std::string_view> names;
  for (const std::string& name : choices) {
    for (const int family : {AF_INET, AF_INET6}) {
      for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
        if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
        if (entry->ifa_name == name) return ip_address_of(entry->ifa_addr);
        names.insert(entry->ifa_name);
      }
    }
  }
  fail("this host has no network interface \"{}\" with an address; set GLOO_SOCKET_IFNAME to one of: {}.",
       fmt::format("{}", fmt::join(choices, "\" or \"")), fmt::format("{}", fmt::join(names, ", ")));
}

std::vector<Address> Address::outward() {
  const auto interfaces = list_interfaces();
  std::vector<Address> addresses;
  for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
    addresses.push_back(ip_address_of(entry->ifa_addr));
  }
  return addresses;
}

Address Address::route() const {
  if (is_named()) return loopback();
  // Connecting a UDP socket only makes the kernel choose a route.
  asio::io_context io;
  asio::ip::udp::socket probe(io);
  try {
    probe.connect(asio::ip::udp::endpoint(asio::ip::make_address(host_), port_));
  } catch (const std::system_error& error) {
    fail("this host has no route to {}: {}.", host_, error.code().message());
  }
  return {probe.local_endpoint().address().to_string(), 0};
}

bool Address::is_on_this_host_only() const { return is_named() || host_.starts_with("127.") || host_ == "::1"; }

std::string Address::to_string() const {
  if (is_named()) return host_;
  const bool ipv6 = host_.find(':') != std::string::npos;
  return ipv6 ? fmt::format("[{}]:{}", host_, port_) : fmt::format("{}:{}", host_, port_);
}

Descriptor Address::listen() const {
  asio::io_context io;
  asio::basic_socket_acceptor<Stream> acceptor(io);
  open_for(acceptor, *this);
  acceptor.bind(endpoint_of(*this));
  acceptor.listen();
  return Descriptor(acceptor.release());
}

struct Socket::State {
  /// Calls `start` with a completion handler, and runs that one operation until it ends or the deadline passes.
  template <class Start>
  void run(Deadline deadline, const Start& start) {
    std::optional<std::error_code> result;
    start([&](std::error_code error, auto... /*bytes*/) { result = error; });
    io.restart();
    io.run_until(deadline);
    io.poll();  // If this process was paused past the deadline, the answer may have come in good time.
    if (!result) {
      socket.close();
      io.run();  // Calls the cancelled operation's handler, while `result` still exists.
      throw_errno(ETIMEDOUT);
    }
    if (*result) throw_errno(*result == asio::error::eof ? ECONNRESET : result->value());
  }

  asio::io_context io;
  Stream::socket socket{io};
};

Socket::Socket(const Address& address, Deadline deadline) : state_(std::make_unique<State>()) {
  open_for(state_->socket, address);
  state_->run(deadline, [&](auto done) { state_->socket.async_connect(endpoint_of(address), done); });
}

Socket::~Socket() = default;

void Socket::write(std::string_view bytes, Deadline deadline) {
  state_->run(deadline, [&](auto done) { asio::async_write(state_->socket, asio::buffer(bytes), done); });
}

std::string Socket::read(size_t size, Deadline deadline) {
  std::string bytes(size, '\0');
  state_->run(deadline, [&](auto done) { asio::async_read(state_->socket, asio::buffer(bytes), done); });
  return bytes;
}

Descriptor Socket::release() { return Descriptor(state_->socket.release()); }

std::string host_name() { return asio::ip::host_name(); }

}  // namespace weft::detail::process
