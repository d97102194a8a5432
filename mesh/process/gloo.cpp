#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <condition_variable>
#include <csignal>

#include "weft/mesh/process/transport.h"
#include "weft/mesh/process/waiting.h"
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

class GlooTransport final : public Transport {
 public:
  GlooTransport(std::shared_ptr<Job> job, int rank, const std::string& address, const Exchange& exchange,
                Deadline deadline)
      : job_(std::move(job)), lifelines_(job_->size()) {
    context_ = gloo::transport::tcp::CreateDevice(address.c_str())->createContext(rank, job_->size());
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

  void shut_down() noexcept override {
    shut_ = true;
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
      // If the connection has gone, the wait says so.
      succeeds([&] { sending ? buffer_->send(peer, tag) : buffer_->recv(peer, tag); });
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
        check(!transport_.shut_, "this rank's collectives were abandoned after an error.");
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
    const std::unique_ptr<GlooBuffer> buffer_;
  };

  template <class Call>
  static bool succeeds(const Call& call) {
    try {
      call();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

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
  std::shared_ptr<gloo::transport::Context> context_;
  std::vector<std::unique_ptr<GlooBuffer>> lifelines_;  ///< For each peer, a receive that only an error ends.
  std::atomic<bool> shut_ = false;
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
