#include "weft/mesh/tcp/transport.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <cstring>

#include "weft/mesh/tcp/waiting.h"
#include "weft/runtime/error.h"

namespace weft::detail::process {
namespace {

/// Copying more than this to the sockets takes long enough to be worth doing beside the rank's computation.
constexpr size_t kMostBytesSentByCaller = 256 << 10;

/// How long a waiting rank polls before it sleeps. Linux tends to wake a sleeper on the core of the rank that wrote to
/// it.
constexpr std::chrono::microseconds kSpinTime{500};

bool is_small(Operation& operation) {
  size_t bytes = 0;
  for (const PeerExchange& exchange : operation.exchanges()) bytes += total_bytes(exchange.outgoing);
  return bytes <= kMostBytesSentByCaller;
}

void watch(const Descriptor& epoll, int change, int descriptor, uint32_t events, PeerConnection* connection = nullptr) {
  epoll_event event{.events = events, .data = {.ptr = connection}};
  if (!epoll || descriptor < 0 || epoll_ctl(epoll.get(), change, descriptor, &event) != 0) {
    fail("can't watch the connections to other ranks: {}. Raise the limit: ulimit -n.", std::strerror(errno));
  }
}

}  // namespace

Transport::Transport(std::shared_ptr<Job> job, std::vector<Descriptor> sockets)
    : job_(std::move(job)),
      connections_(sockets.size()),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      thread_epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  watch(epoll_, EPOLL_CTL_ADD, wakeup_.get(), EPOLLIN);
  watch(thread_epoll_, EPOLL_CTL_ADD, wakeup_.get(), EPOLLIN);
  watch(thread_epoll_, EPOLL_CTL_ADD, epoll_.get(), 0);
  for (size_t rank = 0; rank < sockets.size(); ++rank) {
    if (!sockets[rank]) continue;
    const auto& connection = connections_[rank] = std::make_unique<PeerConnection>(std::move(sockets[rank]));
    watch(epoll_, EPOLL_CTL_ADD, connection->descriptor(), EPOLLIN | EPOLLOUT | EPOLLET, connection.get());
  }
  posted_.reserve(kReservedCollectives);
  starting_.reserve(kReservedCollectives);
  thread_ = std::thread([this] {
    try {
      run();
    } catch (...) {
      job_->record_error(std::current_exception());
    }
  });
}

void Transport::post(Operation& operation) {
  std::unique_lock driver(driver_, std::defer_lock);
  const bool drives = is_small(operation) && driver.try_lock() && !stopping_;
  enqueue(operation);
  if (drives) {
    drive(0);
    delegate(in_flight_ > 0);
  } else {
    eventfd_write(wakeup_.get(), 1);
  }
}

void Transport::enqueue(Operation& operation) {
  const std::lock_guard lock(mutex_);
  operation.done_ = false;
  posted_.push_back(&operation);
}

bool Transport::is_done(const Operation& operation) {
  const std::lock_guard lock(mutex_);
  return operation.done_;
}

bool Transport::wait_for(const Operation& operation, std::chrono::milliseconds timeout) {
  if (is_done(operation)) return true;
  const Deadline deadline = now() + timeout;
  if (const std::unique_lock waiter(waiter_, std::try_to_lock); waiter) {
    const std::lock_guard driver(driver_);
    delegate(false);
    const Deadline end_of_spin = now() + kSpinTime;
    while (!stopping_ && !is_done(operation) && now() < deadline) {
      const bool spins = now() < end_of_spin;
      drive(spins ? 0 : milliseconds_until(deadline));
      if (spins && !is_done(operation)) std::this_thread::yield();  // The peer may be queued for this very core.
    }
    delegate(in_flight_ > 0);
  }
  std::unique_lock lock(mutex_);
  return operation_done_.wait_until(lock, deadline, [&] { return operation.done_; });
}

void Transport::shut_down() noexcept {
  if (stopping_.exchange(true)) return;
  eventfd_write(wakeup_.get(), 1);
  {
    // A caller that was driving may have used up that wakeup. From here on none drives.
    const std::lock_guard driver(driver_);
    eventfd_write(wakeup_.get(), 1);
  }
  thread_.join();
  connections_.clear();
}

void Transport::run() {
  while (true) {
    epoll_event event{};
    epoll_wait(thread_epoll_.get(), &event, 1, -1);
    const std::lock_guard driver(driver_);
    if (stopping_) return;
    drive(0);
    delegate(in_flight_ > 0);
  }
}

void Transport::delegate(bool to_thread) {
  if (std::exchange(delegated_, to_thread) == to_thread) return;
  watch(thread_epoll_, EPOLL_CTL_MOD, epoll_.get(), to_thread ? uint32_t{EPOLLIN} : 0);
}

void Transport::drive(int milliseconds) {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds);
  for (int i = 0; i < count; ++i) {
    if (auto* connection = static_cast<PeerConnection*>(events[i].data.ptr)) {
      connection->note_events(events[i].events);
      advance(*connection);
    } else {
      eventfd_t wakeups = 0;
      eventfd_read(wakeup_.get(), &wakeups);
    }
  }
  start_posted_operations();
}

void Transport::start_posted_operations() {
  const auto take_posted = [&] {
    const std::lock_guard lock(mutex_);
    starting_.clear();
    starting_.swap(posted_);
    return !starting_.empty();
  };
  // An operation that finishes a round at once posts its next.
  while (take_posted()) {
    for (Operation* operation : starting_) {
      const std::span<PeerExchange> exchanges = operation->exchanges();
      operation->unfinished_ = exchanges.size();
      ++in_flight_;
      for (PeerExchange& exchange : exchanges) {
        PeerConnection& connection = *connections_[exchange.peer];
        exchange.operation = operation;
        connection.add(exchange);
        advance(connection);
      }
    }
  }
}

void Transport::advance(PeerConnection& connection) {
  while (const PeerExchange* exchange = connection.advance()) {
    Operation& operation = *exchange->operation;
    if (--operation.unfinished_ > 0) continue;
    --in_flight_;
    if (operation.finish_round()) {
      enqueue(operation);
      continue;
    }
    {
      const std::lock_guard lock(mutex_);
      operation.done_ = true;
    }
    operation_done_.notify_all();
  }
}

}  // namespace weft::detail::process
