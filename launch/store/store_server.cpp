#include "weft/launch/store/store_server.h"

#include <cerrno>
#include <system_error>

#include "weft/launch/store/store_protocol.h"

namespace weft::detail::process {
namespace {

/// The longest request is a compare_set, with a key and two values.
constexpr size_t kMaxRequestBytes = 1 + 3 * sizeof(uint64_t) + protocol::kMaxKeyBytes + 2 * protocol::kMaxValueBytes;
/// What all the clients together may write, in the life of the store.
constexpr size_t kMaxWrittenBytes = size_t{1} << 30;

struct IncompleteRequest {};
struct RefusedRequest {};

}  // namespace

/// Reads the request at the front of a connection's inbox. Throws IncompleteRequest or RefusedRequest.
class StoreServer::Request {
 public:
  Request(Server::Connection& connection, std::string_view prefix)
      : connection_(connection), prefix_(prefix), rest_(connection.inbox) {}

  template <class Number>
  Number number() {
    Number value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view value() { return blob(protocol::kMaxValueBytes); }

  std::string_view writable_key() {
    const std::string_view key = readable_key();
    require(key != protocol::kJobKey);
    return key;
  }

  std::string_view readable_key() {
    const std::string_view key = blob(protocol::kMaxKeyBytes);
    require(key.starts_with(prefix_) || key == protocol::kJobKey);
    connection_.trusted |= key != protocol::kJobKey;
    return key;
  }

  void consume() { connection_.inbox.erase(0, connection_.inbox.size() - rest_.size()); }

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

  Server::Connection& connection_;
  std::string_view prefix_, rest_;
};

StoreServer::StoreServer(const Address& address, const std::string& job) : prefix_(protocol::key_prefix(job)) {
  put(protocol::kJobKey, job);
  const auto handler = [this, validated = false](Server::Connection& connection) mutable {
    return serve(connection, validated);
  };
  try {
    server_.emplace(address, Server::Limits{.inbox_bytes = kMaxRequestBytes}, handler);
  } catch (const std::system_error& error) {
    fail("can't listen on {}: {}. {}", address.to_string(), error.code().message(),
         error.code().value() == EADDRNOTAVAIL ? "The master address must be one of the first host's."
                                               : "Choose another port with --master-port or MASTER_PORT.");
  }
}

Server::Outcome StoreServer::serve(Server::Connection& connection, bool& validated) {
  try {
    Request request(connection, prefix_);
    connection.outbox = answer(request, validated);
    request.consume();
    return Server::Outcome::answered;
  } catch (const IncompleteRequest&) {
    return Server::Outcome::needs_more_bytes;
  } catch (const RefusedRequest&) {
    return Server::Outcome::close;
  }
}

std::string StoreServer::answer(Request& request, bool& validated) {
  using protocol::Opcode;
  const auto opcode = request.number<Opcode>();
  Request::require(validated || opcode == Opcode::validate);
  const auto value_of = [&](std::string_view key) {
    const auto entry = values_.find(key);
    return entry == values_.end() ? std::string_view() : entry->second;
  };
  switch (opcode) {
    case Opcode::validate:
      Request::require(request.number<uint32_t>() == protocol::kMagic);
      validated = true;
      return {};
    case Opcode::set: {
      const auto key = request.writable_key();
      put(key, request.value());
      return {};
    }
    case Opcode::compare_set: {
      const auto key = request.writable_key(), expected = request.value(), value = request.value();
      if (value_of(key) == expected) put(key, value);
      return protocol::blob(value_of(key));
    }
    case Opcode::get: return protocol::blob(value_of(request.readable_key()));
    case Opcode::check:
      Request::require(request.number<uint64_t>() == 1);
      return protocol::bytes_of(values_.contains(request.readable_key()) ? protocol::Presence::present
                                                                         : protocol::Presence::absent);
    case Opcode::erase: return protocol::bytes_of(values_.erase(std::string(request.writable_key())));
    default: throw RefusedRequest();
  }
}

void StoreServer::put(std::string_view key, std::string_view value) {
  Request::require(written_bytes_ + key.size() + value.size() <= kMaxWrittenBytes);
  written_bytes_ += key.size() + value.size();
  values_.insert_or_assign(std::string(key), value);
}

}  // namespace weft::detail::process
