#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/tcp/descriptor.h"

// The protocol between two ranks. Each end of an exchange first sends a "ready" frame, which says that its buffers are
// in place. Once it has the other end's, it sends a "data" frame followed by its bytes. So every byte that arrives has
// somewhere to go: nothing is buffered or copied, and a collective that starts early never blocks the connection.

namespace weft::detail::process {

class Operation;

uint64_t total_bytes(const std::vector<iovec>& buffers);

/// Everything that this rank sends to one peer, and receives from it, in one round of a collective.
struct PeerExchange {
  /// Empties the lists of buffers, which keep their memory.
  void reset(uint64_t new_tag);
  void send(const void* data, size_t bytes);
  void receive(void* data, size_t bytes);

  Operation* operation = nullptr;  ///< What it is a part of.
  const Collective* collective = nullptr;
  int peer = 0;              ///< Its rank in the job.
  uint64_t tag = 0;          ///< The same at both ends, and different for every other exchange between the two.
  uint64_t fingerprint = 0;  ///< That of `collective`.
  std::vector<iovec> outgoing, incoming;

  /// If the two ends' fingerprints differ, no buffer is touched. They swap summaries of their collectives instead, for
  /// the error message, and these are this rank's and the peer's.
  std::unique_ptr<std::array<CollectiveSummary, 2>> disagreement;

  bool announced = false;  ///< This end's ready frame is on its way.
  bool matched = false;    ///< The peer's ready frame has arrived.
  bool sent = false;
  bool received = false;
  std::atomic<bool> finished = false;  ///< The only field that another thread may read while this one changes.
};

/// Queues start with room for this many collectives in flight, so that a step allocates nothing however the ranks'
/// timing varies. They grow if there are more.
inline constexpr size_t kReservedCollectives = 256;

/// Carries out exchanges over a socket, and never blocks. Only `lost` may be called from a second thread.
class PeerConnection {
 public:
  explicit PeerConnection(Descriptor socket);

  int descriptor() const { return socket_.get(); }
  /// Whether the peer has closed the connection or broken the protocol. No more exchanges will finish.
  bool lost() const { return lost_; }

  void add(PeerExchange& exchange);
  /// Notes what epoll has reported about the socket.
  void note_events(uint32_t events);
  /// Reads and writes until an exchange has finished, and returns it. Returns null once the socket would block.
  PeerExchange* advance();

 private:
  struct Frame {
    enum class Kind : uint64_t { ready, data };

    Kind kind = Kind::ready;
    uint64_t tag = 0;
    uint64_t value = 0;  ///< A ready frame's fingerprint, or the number of bytes that follow a data frame.
    /// Makes a frame 64 bytes. The data behind it then stays aligned in the kernel's buffers, where it is copied
    /// faster.
    std::array<uint64_t, 5> padding{};
  };

  /// The buffers that are left of one message.
  struct Remainder {
    bool empty() const { return next == buffers.size(); }
    void clear();
    void drop_front(size_t bytes);

    std::vector<iovec> buffers;
    size_t next = 0;
  };

  /// These two return whether they got anywhere.
  bool write_some();
  bool read_some();
  bool choose_next_write();
  void handle_frame();
  /// Calls sendmsg or recvmsg once, and returns whether it moved any bytes. If not, it clears `possible`.
  template <class Call>
  bool transfer(Remainder& remainder, bool& possible, const Call& call);

  Descriptor socket_;
  std::vector<PeerExchange*> active_;  ///< Oldest first.
  std::vector<Frame> early_frames_;    ///< Ready frames for exchanges that this rank has not yet started.
  bool readable_ = true, writable_ = true, broken_ = false;
  std::atomic<bool> lost_ = false;

  Frame ready_frame_, data_frame_, incoming_frame_;
  Remainder writing_, reading_;
  PeerExchange* sending_ = nullptr;    ///< The exchange whose data is being written, if any.
  PeerExchange* receiving_ = nullptr;  ///< The exchange whose data is being read. Null while a frame is.
};

}  // namespace weft::detail::process
