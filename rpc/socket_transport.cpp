// While a worker waits, its own thread reads and writes the sockets, so a call wakes no other thread. While it
// computes, a background thread takes over, so that large messages keep moving and peers keep getting heartbeats.

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <thread>

#include "weft/mesh/tcp/waiting.h"
#include "weft/rpc/transport.h"
#include "weft/runtime/scope_exit.h"

namespace weft::rpc::detail {
namespace {

using weft::detail::process::Descriptor;
using weft::detail::process::milliseconds_until;
using weft::detail::process::now;

/// A wait returns this often, so that its caller can see whether the job has failed.
constexpr Seconds kLongestWait(0.1);
/// The background thread leaves the sockets alone until the worker has been away for this long.
constexpr std::chrono::milliseconds kTakeoverTime(1);
/// Silence is counted in heartbeats and not in seconds, so a job that is suspended as a whole loses no workers.
constexpr int kBeatsPerSilence = 8;

struct Peer {
  Descriptor socket;  ///< Closed once the peer is lost.
  MessageReader reader;
  std::deque<Blob> outbox;
  size_t written = 0;    ///< Of the first blob in the outbox.
  size_t unchecked = 0;  ///< How many blobs have been added since `copy_lent_memory`.
  bool full = false;     ///< Whether the outbox is waiting for room in the socket.
  int silent_beats = 0;
};

class SocketTransport final : public Transport {
 public:
  SocketTransport(int rank, std::vector<Descriptor> sockets, const SocketOptions& options)
      : rank_(rank), options_(options) {
    peers_.reserve(sockets.size());
    for (Descriptor& socket : sockets) {
      peers_.push_back({std::move(socket), MessageReader(options.max_message_bytes)});
      if (peers_.back().socket) watch(static_cast<int>(peers_.size()) - 1, EPOLL_CTL_ADD);
    }
    background_ = std::thread([this] { run_in_background(); });
  }

  ~SocketTransport() override {
    eventfd_write(stop_.get(), 1);
    background_.join();
  }

  void send(int receiver, Message message) override {
    const std::lock_guard lock(mutex_);
    if (receiver == rank_) {
      for (Blob& blob : message.blobs) blob.make_private();
      return deliver(rank_, std::move(message));
    }
    const bool lends = !message.blobs.empty();
    post(receiver, std::move(message));
    if (lends && !peers_[receiver].outbox.empty()) borrowers_.push_back(receiver);
    spent_.clear();
  }

  void copy_lent_memory() override {
    if (borrowers_.empty()) return;
    const std::lock_guard lock(mutex_);
    for (const int rank : std::exchange(borrowers_, {})) {
      std::deque<Blob>& outbox = peers_[rank].outbox;
      const size_t count = std::min(std::exchange(peers_[rank].unchecked, 0), outbox.size());
      for (size_t i = outbox.size() - count; i < outbox.size(); ++i) {
        if (!outbox[i].lender.expired()) outbox[i].make_private();
      }
    }
  }

  std::optional<Message> receive(Deadline deadline) override {
    attending_ = true;
    const weft::detail::ScopeExit leave([this] {
      last_attended_ = now();
      attending_ = false;
    });
    deadline = std::min(deadline, deadline_after(kLongestWait));
    std::unique_lock lock(mutex_);
    for (bool late = false; inbox_.empty() && !late; late = now() >= deadline) {
      spent_.clear();
      lock.unlock();
      Events events;
      const int count = await_events(events, deadline);
      lock.lock();
      handle(events, count);
    }
    if (inbox_.empty()) return std::nullopt;
    Message message = std::move(inbox_.front());
    inbox_.pop_front();
    return message;
  }

 private:
  using Events = std::array<epoll_event, 32>;

  void watch(int rank, int operation) {
    epoll_event event{.events = peers_[rank].full ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.fd = rank}};
    if (!stop_ || epoll_ctl(epoll_.get(), operation, peers_[rank].socket.get(), &event) != 0) {
      fail("can't watch the connections to other workers: {}. Raise the limit: ulimit -n.", std::strerror(errno));
    }
  }

  int await_events(Events& events, Deadline deadline) {
    const Deadline end_of_spin = std::min(deadline, now() + kSpinTime);
    while (options_.spin && now() < end_of_spin) {
      if (const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0)) return count;
      std::this_thread::yield();  // On a busy host the peer may be queued for this very core.
    }
    return epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds_until(deadline));
  }

  void run_in_background() {
    const Seconds beat_period = options_.max_silence / kBeatsPerSilence;
    std::array<pollfd, 2> watched{{{stop_.get(), POLLIN}, {epoll_.get(), POLLIN}}};
    for (Deadline next_beat = deadline_after(beat_period); watched[0].revents == 0;) {
      ::poll(watched.data(), watched.size(), milliseconds_until(next_beat));
      if (now() >= next_beat) {
        beat();
        next_beat = deadline_after(beat_period);
      }
      if (!take_over()) std::this_thread::sleep_for(kTakeoverTime);
    }
  }

  /// Returns false if the worker is seeing to the sockets itself.
  bool take_over() {
    if (attending_ || now() < last_attended_.load() + kTakeoverTime) return false;
    const std::lock_guard lock(mutex_);
    // A worker that has just found the inbox empty would sleep through whatever was put there now.
    if (attending_) return false;
    Events events;
    handle(events, epoll_wait(epoll_.get(), events.data(), events.size(), 0));
    return true;
  }

  void beat() {
    const std::lock_guard lock(mutex_);
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      if (peer.socket && ++peer.silent_beats > kBeatsPerSilence) {
        lose(rank, fmt::format("it has been silent for {:g} s", options_.max_silence.count()));
      }
      if (peer.outbox.empty()) post(rank, {Message::Kind::heartbeat});
    }
  }

  // The rest are called with the mutex held.

  void handle(const Events& events, int count) {
    for (int i = 0; i < count; ++i) {
      const int rank = events[i].data.fd;
      try {
        if (peers_[rank].socket && (events[i].events & EPOLLOUT) != 0) write_some(rank);
        if (peers_[rank].socket && (events[i].events & ~EPOLLOUT) != 0) read_some(rank);
      } catch (const std::exception& error) {
        lose(rank, error.what());
      }
    }
  }

  void post(int rank, Message message) {
    Peer& peer = peers_[rank];
    if (!peer.socket) return;
    peer.unchecked += 1 + message.blobs.size();
    append_for_writing(std::move(message), peer.outbox);
    if (!peer.full) write_some(rank);
  }

  void write_some(int rank) {
    Peer& peer = peers_[rank];
    std::array<iovec, 64> pieces;
    msghdr header{.msg_iov = pieces.data(), .msg_iovlen = std::min(pieces.size(), peer.outbox.size())};
    for (size_t i = 0; i < header.msg_iovlen; ++i) {
      const size_t skipped = i == 0 ? peer.written : 0;
      pieces[i] = {peer.outbox[i].data.get() + skipped, peer.outbox[i].size - skipped};
    }
    const ssize_t size = sendmsg(peer.socket.get(), &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    // A broken connection is reported by the read that follows, once all that the peer did send has been read.
    peer.written += std::max<ssize_t>(size, 0);
    while (!peer.outbox.empty() && peer.written >= peer.outbox.front().size) {
      peer.written -= peer.outbox.front().size;
      spent_.push_back(std::move(peer.outbox.front()));
      peer.outbox.pop_front();
    }
    if (std::exchange(peer.full, !peer.outbox.empty()) != peer.full) watch(rank, EPOLL_CTL_MOD);
  }

  /// One read takes many short messages into a buffer, or part of a large tensor straight into its memory.
  void read_some(int rank) {
    Peer& peer = peers_[rank];
    const bool direct = peer.reader.space().size() >= buffer_.size();
    const std::span<std::byte> target = direct ? peer.reader.space() : buffer_;
    const ssize_t size = recv(peer.socket.get(), target.data(), target.size(), MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return;
    if (size <= 0) return lose(rank, "its connection has closed");
    peer.silent_beats = 0;
    for (std::span<const std::byte> rest = target.first(size); !rest.empty();) {
      auto message = direct ? peer.reader.advance(std::exchange(rest, {}).size()) : peer.reader.consume(rest);
      if (message && message->kind != Message::Kind::heartbeat) deliver(rank, *std::move(message));
    }
  }

  void lose(int rank, const std::string& reason) {
    Peer& peer = peers_[rank];
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, peer.socket.get(), nullptr);
    peer.socket = Descriptor();
    peer.reader = MessageReader(0);
    for (Blob& blob : std::exchange(peer.outbox, {})) spent_.push_back(std::move(blob));
    deliver(rank, {.kind = Message::Kind::lost, .bytes = reason});
  }

  void deliver(int sender, Message message) {
    message.sender = sender;
    message.arrival = now();
    inbox_.push_back(std::move(message));
  }

  const int rank_;
  const SocketOptions options_;
  const Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)};
  const Descriptor stop_{eventfd(0, EFD_CLOEXEC)};
  std::atomic<bool> attending_ = false;  ///< Whether the worker is in `receive`.
  std::atomic<Deadline> last_attended_{Deadline()};
  std::vector<int> borrowers_;  ///< Peers whose outboxes may hold lent memory. Only the worker's thread uses it.

  std::mutex mutex_;
  std::vector<Peer> peers_;  ///< By rank.
  std::deque<Message> inbox_;
  std::vector<Blob> spent_;  ///< Those that have been written. Only the worker's thread may free its tensors.
  std::array<std::byte, 64 << 10> buffer_{};
  std::thread background_;
};

}  // namespace

std::unique_ptr<Transport> make_socket_transport(int rank, std::vector<Descriptor> sockets,
                                                 const SocketOptions& options) {
  return std::make_unique<SocketTransport>(rank, std::move(sockets), options);
}

}  // namespace weft::rpc::detail
