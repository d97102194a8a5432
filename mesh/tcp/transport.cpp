#include "weft/mesh/tcp/transport.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <cstring>

#include "weft/runtime/error.h"

namespace weft::detail::process {

Transport::Transport(std::shared_ptr<Job> job, std::vector<Descriptor> sockets)
    : job_(std::move(job)),
      connections_(sockets.size()),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  const auto watch = [&](int descriptor, uint32_t events, PeerConnection* connection) {
    epoll_event event{.events = events, .data = {.ptr = connection}};
    if (!epoll_ || !wakeup_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      fail("can't watch the connections to other ranks: {}. Raise the limit: ulimit -n.", std::strerror(errno));
    }
  };
  watch(wakeup_.get(), EPOLLIN, nullptr);
  for (size_t rank = 0; rank < sockets.size(); ++rank) {
    if (!sockets[rank]) continue;
    connections_[rank] = std::make_unique<PeerConnection>(std::move(sockets[rank]));
    watch(connections_[rank]->descriptor(), EPOLLIN | EPOLLOUT | EPOLLET, connections_[rank].get());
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
  {
    const std::lock_guard lock(mutex_);
    operation.done_ = false;
    posted_.push_back(&operation);
  }
  eventfd_write(wakeup_.get(), 1);
}

bool Transport::wait_for(const Operation& operation, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return operation_done_.wait_for(lock, timeout, [&] { return operation.done_; });
}

void Transport::shut_down() noexcept {
  if (stopping_.exchange(true)) return;
  eventfd_write(wakeup_.get(), 1);
  thread_.join();
  connections_.clear();
}

void Transport::run() {
  std::array<epoll_event, 64> events{};
  while (!stopping_) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    for (int i = 0; i < count; ++i) {
      if (auto* connection = static_cast<PeerConnection*>(events[i].data.ptr)) {
        connection->note_events(events[i].events);
        advance(*connection);
      } else {
        start_posted_operations();
      }
    }
  }
}

void Transport::start_posted_operations() {
  eventfd_t wakeups = 0;
  eventfd_read(wakeup_.get(), &wakeups);
  {
    const std::lock_guard lock(mutex_);
    starting_.swap(posted_);
  }
  for (Operation* operation : starting_) {
    const std::span<PeerExchange> exchanges = operation->exchanges();
    operation->unfinished_ = exchanges.size();
    for (PeerExchange& exchange : exchanges) {
      PeerConnection& connection = *connections_[exchange.peer];
      exchange.operation = operation;
      connection.add(exchange);
      advance(connection);
    }
  }
  starting_.clear();
}

void Transport::advance(PeerConnection& connection) {
  while (const PeerExchange* exchange = connection.advance()) {
    Operation& operation = *exchange->operation;
    if (--operation.unfinished_ > 0) continue;
    if (operation.finish_round()) {
      post(operation);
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
