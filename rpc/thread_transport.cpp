#include <thread>

#include "weft/rpc/transport.h"

namespace weft::rpc::detail {

class Inboxes::Connection final : public Transport {
 public:
  Connection(std::vector<Inbox>& inboxes, int rank, std::shared_ptr<weft::detail::Job> job, bool spin)
      : inboxes_(inboxes), rank_(rank), job_(std::move(job)), spin_(spin) {}

  void send(int receiver, Message message) override {
    // Only the sender's thread may free a tensor of the sender's, so even one that nothing else holds is copied.
    for (Blob& blob : message.blobs) blob.make_private();
    message.sender = rank_;
    {
      const std::lock_guard lock(inboxes_[receiver].mutex);
      message.arrival = Deadline::clock::now();
      inboxes_[receiver].messages.push_back(std::move(message));
    }
    job_->wake(receiver);
  }

  std::optional<Message> receive(Deadline deadline) override {
    const uint64_t wakeups = job_->wakeups(rank_);
    if (auto message = take()) return message;
    const Deadline end_of_spin = std::min(deadline, Deadline::clock::now() + kSpinTime);
    while (spin_ && job_->wakeups(rank_) == wakeups && Deadline::clock::now() < end_of_spin) std::this_thread::yield();
    if (!job_->failed()) job_->sleep(rank_, wakeups, deadline);
    return take();
  }

 private:
  std::optional<Message> take() {
    auto& [mutex, messages] = inboxes_[rank_];
    const std::lock_guard lock(mutex);
    if (messages.empty()) return std::nullopt;
    Message message = std::move(messages.front());
    messages.pop_front();
    return message;
  }

  std::vector<Inbox>& inboxes_;
  int rank_;
  std::shared_ptr<weft::detail::Job> job_;
  bool spin_;
};

std::unique_ptr<Transport> Inboxes::connect(int rank, std::shared_ptr<weft::detail::Job> job, bool spin) {
  return std::make_unique<Connection>(inboxes_, rank, std::move(job), spin);
}

}  // namespace weft::rpc::detail
