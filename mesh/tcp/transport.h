#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "weft/mesh/communicator.h"
#include "weft/mesh/job.h"

namespace weft::process {

/// Moves tagged messages between the host memories of a job's ranks, in the background and with no copy of its own.
/// Between two ranks, sends and receives with the same tag match in order; a send must fit in its receive.
class Transport {
 public:
  enum class Outcome { done, timed_out, disconnected };

  class Message {
   public:
    virtual ~Message() = default;
    /// Throws if the job fails, or the transport is shut down, before the message is through.
    virtual Outcome wait(Deadline deadline) = 0;
  };

  virtual ~Transport() = default;

  virtual std::unique_ptr<Message> send(int rank, uint64_t tag, const void* data, size_t bytes) = 0;
  virtual std::unique_ptr<Message> receive(int rank, uint64_t tag, void* data, size_t bytes) = 0;
  /// Sets off the messages made so far.
  virtual void flush() = 0;
  /// Once this returns, no message's memory is touched again.
  virtual void shut_down() noexcept = 0;
};

/// Every rank gives some bytes, and gets everyone's.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

/// Gloo's TCP connections to all the other ranks of `job`, from this host's `address`. Throws in a build without Gloo.
std::shared_ptr<Transport> connect_gloo(const std::shared_ptr<Job>& job, int rank, const std::string& address,
                                        const Exchange& exchange, Deadline deadline);

/// The communicator of all the ranks of `job`, on the CPU. Sums have the same bits as between threads.
std::unique_ptr<Communicator> make_message_communicator(Device& device, std::shared_ptr<Transport> transport,
                                                        std::shared_ptr<Job> job, int rank, Deadline deadline);

}  // namespace weft::process
