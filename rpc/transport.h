#pragma once

#include "weft/mesh/job.h"
#include "weft/mesh/tcp/descriptor.h"
#include "weft/rpc/message.h"

namespace weft::rpc::detail {

/// Carries one worker's messages. Those from one worker to another arrive in the order in which they were sent. Only
/// the worker's own thread calls it.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Never waits for the receiver, which may be this worker itself.
  virtual void send(int receiver, Message message) = 0;
  /// Copies those tensors that have yet to leave and that something else holds. Call it between a `send` and any code
  /// that might write to a tensor.
  virtual void copy_lent_memory() {}
  /// The next message, or nothing if the deadline passes. It may also return nothing sooner.
  virtual std::optional<Message> receive(Deadline deadline) = 0;
};

/// How long a worker that has a core to itself polls before it sleeps. Waking takes longer than a short call does.
inline constexpr std::chrono::microseconds kSpinTime(200);

/// The queues of workers that are threads of one process.
class Inboxes {
 public:
  explicit Inboxes(int workers) : inboxes_(workers) {}

  /// This object must outlive the result.
  std::unique_ptr<Transport> connect(int rank, std::shared_ptr<weft::detail::Job> job, bool spin);

 private:
  class Connection;
  struct Inbox {
    std::mutex mutex;
    std::deque<Message> messages;
  };

  std::vector<Inbox> inboxes_;
};

struct SocketOptions {
  size_t max_message_bytes = 0;
  Seconds max_silence{};  ///< A worker that sends nothing for so long, not even a heartbeat, counts as lost.
  bool spin = false;
};

/// For a worker that is a process. `sockets` are by rank, with none for its own.
std::unique_ptr<Transport> make_socket_transport(int rank, std::vector<weft::detail::process::Descriptor> sockets,
                                                 const SocketOptions& options);

}  // namespace weft::rpc::detail
