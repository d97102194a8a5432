#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "weft/mesh/job.h"
#include "weft/mesh/tcp/peer_connection.h"

namespace weft::detail::process {

/// Work for a Transport: one or more rounds, each of which is an exchange with some of the peers.
class Operation {
 public:
  virtual ~Operation() = default;

  /// The exchanges of the current round. There is at least one.
  virtual std::span<PeerExchange> exchanges() = 0;
  /// Called by the transport's driver once they have all finished. Returns whether it has set up another round.
  virtual bool finish_round() = 0;

 private:
  friend class Transport;

  size_t unfinished_ = 0;  ///< Used only by the transport's driver.
  bool done_ = false;      ///< Guarded by the transport's mutex.
};

/// One rank's connections to all the others, and the thread that moves data over them while the rank computes.
///
/// One thread at a time is the *driver*. It alone touches the sockets, and an operation from `post` until it is done.
/// Waking a thread costs more than a small collective does, so a caller drives while it waits, and when it posts a
/// small operation. The transport's own thread drives in between, if anything is in flight.
///
/// It calls epoll itself, because Asio allocates for the operations that it queues, and a step must not allocate.
class Transport {
 public:
  /// `sockets` are by rank, with none for this rank.
  Transport(std::shared_ptr<Job> job, std::vector<Descriptor> sockets);
  ~Transport() { shut_down(); }

  void post(Operation& operation);
  /// Returns whether `operation` is done, after waiting at most `timeout` for it.
  bool wait_for(const Operation& operation, std::chrono::milliseconds timeout);
  bool lost_connection_to(int rank) const { return connections_[rank]->lost(); }

  /// Stops the thread and closes the connections. Once this returns, no operation's memory is touched again.
  void shut_down() noexcept;
  bool is_shut_down() const { return stopping_; }

 private:
  void run();
  void enqueue(Operation& operation);
  bool is_done(const Operation& operation);

  // Only the driver calls these.
  /// Does all that can be done without blocking, after waiting at most `milliseconds` for there to be something.
  void drive(int milliseconds);
  void start_posted_operations();
  void advance(PeerConnection& connection);
  /// Sets whether the sockets' events wake the transport's thread.
  void delegate(bool to_thread);

  const std::shared_ptr<Job> job_;
  std::vector<std::unique_ptr<PeerConnection>> connections_;  ///< By rank.
  const Descriptor epoll_;                                    ///< Watches the sockets and `wakeup_`.
  const Descriptor thread_epoll_;  ///< What the thread sleeps on: `wakeup_`, and `epoll_` while it is delegated.
  const Descriptor wakeup_;        ///< An eventfd, which says to look at `posted_` and `stopping_`.
  std::atomic<bool> stopping_ = false;

  std::mutex waiter_;  ///< Held by the one caller that drives as it waits. Any others sleep on `operation_done_`.
  std::mutex driver_;  ///< Held by the driver, and guards the next three.
  std::vector<Operation*> starting_;  ///< The driver swaps this with `posted_`, and works through it.
  int in_flight_ = 0;
  bool delegated_ = false;

  std::mutex mutex_;
  std::condition_variable operation_done_;
  std::vector<Operation*> posted_;  ///< Guarded by `mutex_`.
  std::thread thread_;
};

}  // namespace weft::detail::process
