#include "weft/mesh/tcp/server.h"

#include <sys/resource.h>

#include <array>
#include <asio/basic_socket_acceptor.hpp>
#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/write.hpp>
#include <cerrno>
#include <list>
#include <thread>

namespace weft::detail::process {
namespace {

using Stream = asio::generic::stream_protocol;

/// Every rank of a job keeps a connection, and the usual soft limit is about a thousand open files.
void raise_limit_on_open_files() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
  setrlimit(RLIMIT_NOFILE, &files);
}

/// The operation in progress on its socket owns it, so a connection closes when none is started.
struct Client final : Server::Connection {
  Client(Stream::socket accepted, Server::Handler own_handler)
      : socket(std::move(accepted)), handler(std::move(own_handler)) {}

  Descriptor release() override { return socket.is_open() ? Descriptor(socket.release()) : Descriptor(); }

  Stream::socket socket;
  Server::Handler handler;
  std::array<char, 16 << 10> received{};
};

}  // namespace

class Server::State {
 public:
  State(Descriptor listener, Limits limits, Handler handler)
      : address_(Address::of(listener)),
        limits_(limits),
        handler_(std::move(handler)),
        listener_(io_, protocol_, listener.release()) {
    raise_limit_on_open_files();
    accept_next();
    thread_ = std::jthread([this] { io_.run(); });
  }
  ~State() { io_.stop(); }

  const Address& address() const { return address_; }

 private:
  void accept_next() {
    listener_.async_wait(asio::socket_base::wait_read, [this](std::error_code /*error*/) {
      // Asio's own accept would let a child process that another thread starts meanwhile inherit the socket.
      const int handle = accept4(listener_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
      make_way(/*out_of_descriptors=*/handle < 0 && errno == EMFILE);
      if (handle >= 0) {
        const auto client = std::make_shared<Client>(Stream::socket(io_, protocol_, handle), handler_);
        untrusted_.push_back(client);
        read_more(client);
      }
      accept_next();
    });
  }

  void make_way(bool out_of_descriptors) {
    untrusted_.remove_if(
        [](const std::weak_ptr<Client>& client) { return client.expired() || client.lock()->trusted; });
    if (untrusted_.empty() || (untrusted_.size() < limits_.untrusted_connections && !out_of_descriptors)) return;
    untrusted_.front().lock()->release();  // Dropping the descriptor closes it.
    untrusted_.pop_front();
  }

  void read_more(const std::shared_ptr<Client>& client) {
    const size_t room = limits_.inbox_bytes - client->inbox.size();
    if (room == 0) return;
    client->socket.async_read_some(asio::buffer(client->received, room),
                                   [this, client](std::error_code error, size_t size) {
                                     client->inbox.append(client->received.data(), size);
                                     if (!error) serve(client);
                                   });
  }

  /// A request waits until the last reply has been sent, so a client that never reads can't fill the memory.
  void serve(const std::shared_ptr<Client>& client) {
    while (client->outbox.empty()) {
      const Outcome outcome = client->inbox.empty() ? Outcome::needs_more_bytes : client->handler(*client);
      if (outcome == Outcome::close) return;
      if (outcome == Outcome::needs_more_bytes) return read_more(client);
    }
    asio::async_write(client->socket, asio::buffer(client->outbox),
                      [this, client](std::error_code error, size_t /*size*/) {
                        client->outbox.clear();
                        if (!error) serve(client);
                      });
  }

  const Address address_;
  const Limits limits_;
  const Handler handler_;
  /// Asio needs to know a socket's family only to open it, and these sockets are open already.
  const Stream protocol_{AF_UNSPEC, 0};
  asio::io_context io_;
  asio::basic_socket_acceptor<Stream> listener_;
  std::list<std::weak_ptr<Client>> untrusted_;  ///< Oldest first.
  std::jthread thread_;
};

Server::Server(const Address& address, Limits limits, Handler handler)
    : state_(std::make_unique<State>(address.listen(), limits, std::move(handler))) {}

Server::~Server() = default;

const Address& Server::address() const { return state_->address(); }

}  // namespace weft::detail::process
