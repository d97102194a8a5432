#include "weft/mesh/tcp/socket.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <memory>
#include <set>

#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::process {
namespace {

Descriptor open_stream_socket(int family) {
  Descriptor socket(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  check(bool(socket), "can't open a socket: {}.", std::strerror(errno));
  // The first sends short requests at once; the second lets a job follow another on its port.
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return socket;
}

std::shared_ptr<ifaddrs> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail("can't list the network interfaces: {}.", std::strerror(errno));
  return {first, freeifaddrs};
}

}  // namespace

Address::Address(const sockaddr* address, socklen_t size) : size_(size) { std::memcpy(&storage_, address, size); }

std::optional<Address> Address::resolve(const std::string& host, int port) {
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) continue;
    const ScopeExit release([&] { freeaddrinfo(found); });
    return Address(found->ai_addr, found->ai_addrlen);
  }
  return std::nullopt;
}

Address Address::named(std::string_view name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 2);
  return {reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)};
}

Address Address::of(const Descriptor& socket) {
  Address address;
  address.size_ = sizeof address.storage_;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage_), &address.size_);
  return address;
}

Address Address::of_interface(const std::string& name) {
  const auto interfaces = list_interfaces();
  std::set<std::string_view> names;
  for (const auto& [family, size] : {std::pair{AF_INET, sizeof(sockaddr_in)}, {AF_INET6, sizeof(sockaddr_in6)}}) {
    for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      if (entry->ifa_name == name) return {entry->ifa_addr, static_cast<socklen_t>(size)};
      names.insert(entry->ifa_name);
    }
  }
  fail("this host has no network interface \"{}\" with an address; choose one of: {}.", name,
       fmt::format("{}", fmt::join(names, ", ")));
}

std::vector<Address> Address::outward() {
  const auto interfaces = list_interfaces();
  std::vector<Address> addresses;
  for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING)
      addresses.push_back({entry->ifa_addr, sizeof(sockaddr_in)});
  }
  return addresses;
}

Address Address::route() const {
  if (family() == AF_UNIX) return loopback();
  const Descriptor probe(::socket(family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::connect(probe.get(), get(), size_) != 0)
    fail("this host has no route to {}: {}.", host(), std::strerror(errno));
  return of(probe);
}

bool Address::is_on_this_host_only() const {
  return family() == AF_UNIX || host().starts_with("127.") || host() == "::1";
}

std::string Address::host() const {
  char text[NI_MAXHOST] = "";
  getnameinfo(get(), size_, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

int Address::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  return ntohs(reinterpret_cast<const sockaddr_in*>(&storage_)->sin_port);
}

std::string Address::to_string() const {
  if (family() == AF_UNIX) return fmt::format("@{}", &reinterpret_cast<const sockaddr_un*>(&storage_)->sun_path[1]);
  return family() == AF_INET6 ? fmt::format("[{}]:{}", host(), port()) : fmt::format("{}:{}", host(), port());
}

Descriptor Address::listen() const {
  Descriptor socket = open_stream_socket(family());
  if (::bind(socket.get(), get(), size_) == 0 && ::listen(socket.get(), SOMAXCONN) == 0) return socket;
  const int cause = errno;
  fail("can't listen on {}: {}. {}", to_string(), std::strerror(cause),
       cause == EADDRNOTAVAIL ? "The master address must be one of the first host's."
                              : "Choose another port with --master-port or MASTER_PORT.");
}

Descriptor Address::connect() const {
  Descriptor socket = open_stream_socket(family());
  return ::connect(socket.get(), get(), size_) == 0 || errno == EINPROGRESS ? std::move(socket) : Descriptor();
}

std::string host_name() {
  char name[HOST_NAME_MAX + 1] = "";
  gethostname(name, HOST_NAME_MAX);
  return name;
}

}  // namespace weft::process
