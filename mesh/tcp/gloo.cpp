#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <condition_variable>
#include <csignal>

#include "weft/mesh/tcp/descriptor.h"
#include "weft/mesh/tcp/transport.h"
#include "weft/mesh/tcp/waiting.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

// Gloo's own timeouts close every connection, and it tells a message that is half sent nothing of a lost one. So waits
// here have no timeout: a ticker interrupts them, and they look at the deadline, the job and the connection themselves.

namespace weft::process {
namespace {

using GlooBuffer = gloo::transport::UnboundBuffer;

constexpr std::chrono::milliseconds kTick(50), kNever = std::chrono::hours(24);
/// A rank that fails closes its connections too. This many ticks let its own account arrive first.
constexpr int kTicksBeforeBlame = 10;
constexpr uint64_t kLifelineTag = 0;

template <class Call>
bool succeeds(const Call& call) {
  try {
    call();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// Hands sends and receives to Gloo on Gloo's own thread. That thread spins while any other is inside a connection,
/// which costs a whole time slice whenever the two share a core.
// NOLINTBEGIN(modernize-use-override): which functions override depends on Gloo's version.
class Outbox final : public gloo::transport::tcp::Handler {
 public:
  struct Item {
    std::shared_ptr<GlooBuffer> buffer;
    int peer;
    uint64_t tag;
    bool sending;
  };

  explicit Outbox(const std::shared_ptr<gloo::transport::Device>& device)
      : device_(std::static_pointer_cast<gloo::transport::tcp::Device>(device)) {
    device_->registerDescriptor(bell_.get(), EPOLLIN, this);
  }
  ~Outbox() { device_->unregisterDescriptor(bell_.get(), this); }

  void add(const Item& item) {
    const std::lock_guard lock(mutex_);
    queued_.push_back(item);
  }
  void flush() const { eventfd_write(bell_.get(), 1); }

  /// Must precede the closing of a connection, which holds its lock until Gloo's thread is free.
  void close() {
    const std::lock_guard lock(posting_mutex_);
    closed_ = true;
  }
  bool closed() const { return closed_; }

  // Gloo calls the first of these since 2025, and the second before.
  void handleEvents(gloo::transport::tcp::Loop& /*loop*/, int /*events*/) { post(); }
  void handleEvents(int /*events*/) { post(); }

 private:
  void post() {
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    {
      const std::lock_guard lock(mutex_);
      posting_.swap(queued_);
    }
    const std::lock_guard lock(posting_mutex_);
    if (closed_) posting_.clear();
    for (const Item& item : posting_) {
      // If the connection has gone, the wait says so.
      succeeds([&] { item.sending ? item.buffer->send(item.peer, item.tag) : item.buffer->recv(item.peer, item.tag); });
    }
    posting_.clear();
  }

  const std::shared_ptr<gloo::transport::tcp::Device> device_;
  const Descriptor bell_{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  std::mutex mutex_, posting_mutex_;
  std::vector<Item> queued_, posting_;
  std::atomic<bool> closed_ = false;
};
// NOLINTEND(modernize-use-override)

class GlooTransport final : public Transport {
 public:
  GlooTransport(std::shared_ptr<Job> job, int rank, const std::string& address, const Exchange& exchange,
                Deadline deadline)
      : job_(std::move(job)),
        device_(gloo::transport::tcp::CreateDevice(address.c_str())),
        context_(device_->createContext(rank, job_->size())),
        outbox_(device_),
        lifelines_(job_->size()) {
    context_->setTimeout(std::chrono::milliseconds(std::max(1, milliseconds_until(deadline))));
    std::string own;
    for_each_peer([&](int peer) {
      const std::vector<char> bytes = context_->createPair(peer)->address().bytes();
      own.append(bytes.begin(), bytes.end());
    });
    const std::vector<std::string> addresses = exchange(own);
    for_each_peer([&](int peer) {
      const size_t length = addresses[peer].size() / (job_->size() - 1);
      const char* bytes = &addresses[peer][length * (rank < peer ? rank : rank - 1)];
      try {
        context_->getPair(peer)->connect({bytes, bytes + length});
        lifelines_[peer] = context_->createUnboundBuffer(nullptr, 0);
        lifelines_[peer]->recv(peer, kLifelineTag);
      } catch (const std::exception& error) {
        fail(
            "rank {}, at {}, can't connect to rank {}: {}. Hosts must reach each other on all ports; "
            "GLOO_SOCKET_IFNAME chooses the interface.",
            rank, address, peer, error.what());
      }
    });
    ticker_ = std::jthread([this](const std::stop_token& stop) { tick_until(stop); });
  }

  std::unique_ptr<Message> send(int rank, uint64_t tag, const void* data, size_t bytes) override {
    return std::make_unique<GlooMessage>(*this, rank, true, tag, const_cast<void*>(data), bytes);
  }
  std::unique_ptr<Message> receive(int rank, uint64_t tag, void* data, size_t bytes) override {
    return std::make_unique<GlooMessage>(*this, rank, false, tag, data, bytes);
  }
  void flush() override { outbox_.flush(); }

  void shut_down() noexcept override {
    outbox_.close();
    for_each_peer([&](int peer) { context_->getPair(peer)->close(); });
  }

 private:
  class GlooMessage final : public Message {
   public:
    GlooMessage(GlooTransport& transport, int peer, bool sending, uint64_t tag, void* data, size_t bytes)
        : transport_(transport),
          peer_(peer),
          sending_(sending),
          buffer_(transport.context_->createUnboundBuffer(data, bytes)) {
      transport.outbox_.add({buffer_, peer, tag, sending});
    }

    Outcome wait(Deadline deadline) override {
      transport_.with_waiting([&](auto& waiting) { waiting.push_back(this); });
      const ScopeExit leave([&] { transport_.with_waiting([&](auto& waiting) { std::erase(waiting, this); }); });
      for (int ticks_lost = 0;;) {
        bool done = false;
        if (!succeeds([&] { done = sending_ ? buffer_->waitSend(kNever) : buffer_->waitRecv(kNever); })) {
          std::this_thread::sleep_for(kTick);
        }
        if (done) return Outcome::done;
        transport_.job_->check();
        check(!transport_.outbox_.closed(), "this rank's collectives were abandoned after an error.");
        if (!transport_.connected_to(peer_)) {
          if (++ticks_lost > kTicksBeforeBlame) return Outcome::disconnected;
        } else if (now() >= deadline) {
          return Outcome::timed_out;
        }
      }
    }

    void interrupt() { sending_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); }

   private:
    GlooTransport& transport_;
    const int peer_;
    const bool sending_;
    const std::shared_ptr<GlooBuffer> buffer_;
  };

  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer != context_->rank) visit(peer);
    }
  }

  template <class Visit>
  void with_waiting(const Visit& visit) {
    const std::lock_guard lock(mutex_);
    visit(waiting_);
  }

  /// A wait that is aborted beforehand returns at once, unless it has an error to throw.
  bool connected_to(int peer) {
    const std::lock_guard lock(mutex_);
    lifelines_[peer]->abortWaitRecv();
    return succeeds([&] { lifelines_[peer]->waitRecv(kNever); });
  }

  void tick_until(const std::stop_token& stop) {
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    while (!stopped.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
      for (GlooMessage* message : waiting_) message->interrupt();
    }
  }

  const std::shared_ptr<Job> job_;
  const std::shared_ptr<gloo::transport::Device> device_;
  const std::shared_ptr<gloo::transport::Context> context_;
  Outbox outbox_;
  std::vector<std::unique_ptr<GlooBuffer>> lifelines_;  ///< For each peer, a receive that only an error ends.
  std::mutex mutex_;
  std::vector<GlooMessage*> waiting_;
  std::jthread ticker_;
};

}  // namespace

std::shared_ptr<Transport> connect_gloo(const std::shared_ptr<Job>& job, int rank, const std::string& address,
                                        const Exchange& exchange, Deadline deadline) {
  // Gloo writes to its sockets with writev, which would end the process when a peer has gone.
  std::signal(SIGPIPE, SIG_IGN);
  return std::make_shared<GlooTransport>(job, rank, address, exchange, deadline);
}

}  // namespace weft::process
