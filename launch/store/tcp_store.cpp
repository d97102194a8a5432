#include <poll.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>

#include "weft/launch/store/store_protocol.h"

namespace weft::process {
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
    // A set has no reply. This one shows that other processes can now see the value.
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
    socket_ = address_.connect();
    if (!socket_) drop(errno);
    send(bytes_of(Opcode::validate) + bytes_of(protocol::kMagic));
    const auto owner = read_key(protocol::kJobKey);
    fresh_ = owner.has_value();
    if (!owner || owner == job_) return;
    socket_ = Descriptor();
    fail(
        "the store at {} belongs to another job: it serves \"{}\", and this is \"{}\". Give all hosts of a job the "
        "same "
        "job id and sizes, and each job a port of its own.",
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
    transfer(POLLOUT, bytes.size(),
             [&](size_t done) { return ::send(socket_.get(), &bytes[done], bytes.size() - done, MSG_NOSIGNAL); });
  }

  void receive(char* data, size_t size) {
    transfer(POLLIN, size, [&](size_t done) { return ::recv(socket_.get(), data + done, size - done, 0); });
  }

  template <class Number>
  Number receive() {
    Number number;
    receive(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string receive_blob() {
    const auto size = receive<uint64_t>();
    if (size > protocol::kMaxValueBytes) not_a_store();
    std::string bytes(size, '\0');
    receive(bytes.data(), size);
    return bytes;
  }

  template <class Step>
  void transfer(short event, size_t size, const Step& step) {
    for (size_t done = 0; done < size;) {
      pollfd watched{socket_.get(), event};
      if (poll(&watched, 1, milliseconds_until(deadline_)) == 0) drop(ETIMEDOUT);
      const ssize_t moved = step(done);
      if (moved == 0) drop(ECONNRESET);
      if (moved < 0 && errno != EAGAIN && errno != EINTR) drop(errno);
      done += std::max<ssize_t>(moved, 0);
    }
  }

  /// A late reply would be taken for the next request's, so the connection is not used again.
  [[noreturn]] void drop(int cause) {
    socket_ = Descriptor();
    throw StoreUnreachable(fmt::format("can't reach the store at {} ({})", address_.to_string(), std::strerror(cause)),
                           cause == ECONNREFUSED || cause == ECONNRESET || cause == EPIPE);
  }

  [[noreturn]] void not_a_store() {
    socket_ = Descriptor();
    fail("what listens at {} is not a job's store; check the master address and port.", address_.to_string());
  }

  const Address address_;
  const std::string job_;
  const std::string prefix_;
  std::atomic<bool> fresh_ = false;
  std::mutex mutex_;
  Descriptor socket_;
  Deadline deadline_;
};

}  // namespace

std::unique_ptr<Store> make_tcp_store(const Address& address, const std::string& job) {
  return std::make_unique<TcpStore>(address, job);
}

}  // namespace weft::process
