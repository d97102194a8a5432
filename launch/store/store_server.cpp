#include "weft/launch/store/store_server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <cerrno>
#include <vector>

#include "weft/launch/store/store_protocol.h"

namespace weft::process {
namespace {

constexpr int kMaxStrangers = 256;
constexpr size_t kMaxWrittenBytes = size_t{1} << 30;

struct IncompleteRequest {};
struct RefusedRequest {};

}  // namespace

/// Reads the request at the front of a client's inbox. Throws IncompleteRequest or RefusedRequest.
class StoreServer::Request {
 public:
  Request(Client& client, std::string_view prefix) : client_(client), prefix_(prefix), rest_(client.inbox) {}

  template <class Number>
  Number number() {
    Number value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view value() { return blob(protocol::kMaxValueBytes); }

  std::string_view own_key() {
    const std::string_view key = readable_key();
    require(key != protocol::kJobKey);
    return key;
  }

  std::string_view readable_key() {
    const std::string_view key = blob(protocol::kMaxKeyBytes);
    require(key.starts_with(prefix_) || key == protocol::kJobKey);
    client_.member |= key != protocol::kJobKey;
    return key;
  }

  void consume() { client_.inbox.erase(0, client_.inbox.size() - rest_.size()); }

  static void require(bool condition) {
    if (!condition) throw RefusedRequest();
  }

 private:
  std::string_view blob(size_t limit) {
    const auto size = number<uint64_t>();
    require(size <= limit);
    return take(size);
  }

  std::string_view take(size_t size) {
    if (size > rest_.size()) throw IncompleteRequest();
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  Client& client_;
  std::string_view prefix_, rest_;
};

StoreServer::StoreServer(const Address& address, const std::string& job)
    : prefix_(protocol::key_prefix(job)), listener_(address.listen()), stop_(eventfd(0, EFD_CLOEXEC)) {
  // Every rank keeps a connection, and the usual soft limit is about a thousand.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
    setrlimit(RLIMIT_NOFILE, &files);
  }
  put(protocol::kJobKey, job);
  thread_ = std::thread(&StoreServer::serve, this);
}

StoreServer::~StoreServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void StoreServer::serve() {
  while (true) {
    std::vector<pollfd> watched{{stop_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const Client& client : clients_) {
      watched.push_back({client.socket.get(), static_cast<short>(client.outbox.empty() ? POLLIN : POLLOUT)});
    }
    poll(watched.data(), watched.size(), -1);
    if (watched[0].revents != 0) return;
    auto event = watched.begin() + 2;
    for (auto client = clients_.begin(); client != clients_.end(); ++event) {
      client = event->revents == 0 || attend(*client) ? std::next(client) : clients_.erase(client);
    }
    if (watched[1].revents != 0) accept();
  }
}

void StoreServer::accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const bool out_of_descriptors = !socket && errno == EMFILE;
  if (out_of_descriptors || std::ranges::count(clients_, false, &Client::member) >= kMaxStrangers) {
    const auto oldest_stranger = std::ranges::find(clients_, false, &Client::member);
    if (oldest_stranger != clients_.end()) clients_.erase(oldest_stranger);
  }
  if (socket) clients_.push_back({std::move(socket)});
}

bool StoreServer::attend(Client& client) {
  if (client.outbox.empty()) {
    char bytes[16 << 10];
    const ssize_t received = recv(client.socket.get(), bytes, sizeof bytes, 0);
    if (received <= 0) return received < 0 && errno == EAGAIN;
    client.inbox.append(bytes, received);
  }
  // The next request waits until the last reply has gone, so a client that never reads takes no more memory.
  while (true) {
    if (!client.outbox.empty()) {
      const ssize_t sent = send(client.socket.get(), client.outbox.data(), client.outbox.size(), MSG_NOSIGNAL);
      if (sent < 0) return errno == EAGAIN;
      client.outbox.erase(0, sent);
    }
    if (!client.outbox.empty() || client.inbox.empty()) return true;
    try {
      Request request(client, prefix_);
      answer(client, request);
      request.consume();
    } catch (const IncompleteRequest&) {
      return true;
    } catch (const RefusedRequest&) {
      return false;
    }
  }
}

void StoreServer::answer(Client& client, Request& request) {
  using protocol::Opcode;
  const auto opcode = request.number<Opcode>();
  Request::require(client.validated || opcode == Opcode::validate);
  const auto value_of = [&](std::string_view key) {
    const auto entry = values_.find(key);
    return entry == values_.end() ? std::string_view() : entry->second;
  };
  switch (opcode) {
    case Opcode::validate:
      Request::require(request.number<uint32_t>() == protocol::kMagic);
      client.validated = true;
      break;
    case Opcode::set: {
      const auto key = request.own_key();
      put(key, request.value());
      break;
    }
    case Opcode::compare_set: {
      const auto key = request.own_key(), expected = request.value(), value = request.value();
      if (value_of(key) == expected) put(key, value);
      client.outbox = protocol::blob(value_of(key));
      break;
    }
    case Opcode::get: client.outbox = protocol::blob(value_of(request.readable_key())); break;
    case Opcode::check:
      Request::require(request.number<uint64_t>() == 1);
      client.outbox = protocol::bytes_of(values_.contains(request.readable_key()) ? protocol::Presence::present
                                                                                  : protocol::Presence::absent);
      break;
    case Opcode::erase: client.outbox = protocol::bytes_of(values_.erase(std::string(request.own_key()))); break;
    default: throw RefusedRequest();
  }
}

void StoreServer::put(std::string_view key, std::string_view value) {
  Request::require(written_bytes_ + key.size() + value.size() <= kMaxWrittenBytes);
  written_bytes_ += key.size() + value.size();
  values_.insert_or_assign(std::string(key), value);
}

}  // namespace weft::process
