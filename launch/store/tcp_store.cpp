#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>

#include "weft/launch/store/store_protocol.h"

namespace weft::detail::process {
namespace {

using protocol::blob;
using protocol::bytes_of;
using protocol::Opcode;

class TcpStore final : public Store {
 public:
  TcpStore(const Address& address, const std::string& job)
      : address_(address), job_(job), prefix_(protocol::key_prefix(job)) {}

  std::optional<std::string> get(const std::string& key, Deadline deadline) override {
    const auto lock = begin_request(deadline);
    return read_key(prefix_ + key);
  }

  void set(const std::string& key, const std::string& value, Deadline deadline) override {
    const auto lock = begin_request(deadline);
    send(bytes_of(Opcode::set) + blob(prefix_ + key) + blob(value));
    // A set has no reply. Once a later request is answered, other processes can see the value.
    has_key(prefix_ + key);
  }

  std::string claim(const std::string& key, const std::string& value, Deadline deadline) override {
    const auto lock = begin_request(deadline);
    send(bytes_of(Opcode::compare_set) + blob(prefix_ + key) + blob("") + blob(value));
    return receive_blob();
  }

  void erase(const std::string& key, Deadline deadline) override {
    const auto lock = begin_request(deadline);
    send(bytes_of(Opcode::erase) + blob(prefix_ + key));
    receive<int64_t>();
  }

  bool fresh() const override { return fresh_; }

 private:
  std::unique_lock<std::mutex> begin_request(Deadline deadline) {
    std::unique_lock lock(mutex_);
    deadline_ = std::max(deadline, deadline_after(Seconds(1)));
    if (!socket_) connect();
    return lock;
  }

  void connect() {
    with_socket([&] { socket_.emplace(address_, deadline_); });
    send(bytes_of(Opcode::validate) + bytes_of(protocol::kMagic));
    const auto owner = read_key(protocol::kJobKey);
    fresh_ = owner.has_value();
    if (!owner || owner == job_) return;
    socket_.reset();
    fail(
        "the store at {} belongs to another job: it serves \"{}\", and this is \"{}\". Give all hosts of a job the "
        "same job id and sizes, and each job a port of its own.",
        address_.to_string(), *owner, job_);
  }

  bool has_key(std::string_view key) {
    send(bytes_of(Opcode::check) + bytes_of<uint64_t>(1) + blob(key));
    const auto presence = receive<protocol::Presence>();
    if (presence > protocol::Presence::absent) not_a_store();
    return presence == protocol::Presence::present;
  }

  std::optional<std::string> read_key(std::string_view key) {
    if (!has_key(key)) return std::nullopt;
    send(bytes_of(Opcode::get) + blob(key));
    return receive_blob();
  }

  void send(const std::string& bytes) {
    with_socket([&] { socket_->write(bytes, deadline_); });
  }

  std::string receive_bytes(size_t size) {
    return with_socket([&] { return socket_->read(size, deadline_); });
  }

  template <class Number>
  Number receive() {
    Number number{};
    receive_bytes(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string receive_blob() {
    const auto size = receive<uint64_t>();
    if (size > protocol::kMaxValueBytes) not_a_store();
    return receive_bytes(size);
  }

  /// Turns the socket's errors into StoreUnreachable. A late reply would be taken for that of the next request, so the
  /// connection is dropped.
  template <class Call>
  auto with_socket(const Call& call) -> decltype(call()) {
    try {
      return call();
    } catch (const std::system_error& error) {
      socket_.reset();
      const int cause = error.code().value();
      throw StoreUnreachable(
          fmt::format("can't reach the store at {} ({})", address_.to_string(), error.code().message()),
          cause == ECONNREFUSED || cause == ECONNRESET || cause == EPIPE);
    }
  }

  [[noreturn]] void not_a_store() {
    socket_.reset();
    fail("what listens at {} is not a job's store; check the master address and port.", address_.to_string());
  }

  const Address address_;
  const std::string job_;
  const std::string prefix_;
  std::atomic<bool> fresh_ = false;
  std::mutex mutex_;
  std::optional<Socket> socket_;
  Deadline deadline_;
};

}  // namespace

std::unique_ptr<Store> make_tcp_store(const Address& address, const std::string& job) {
  return std::make_unique<TcpStore>(address, job);
}

}  // namespace weft::detail::process
