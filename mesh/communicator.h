#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "weft/runtime/collective_kind.h"
#include "weft/runtime/dtype.h"

namespace weft {

class Device;

using Deadline = std::chrono::steady_clock::time_point;

/// `timeout` from now. It may be infinite.
Deadline deadline_after(std::chrono::duration<double> timeout);

/// One tensor's part in a collective: contiguous device memory on this rank.
struct Transfer {
  const void* input = nullptr;
  void* output = nullptr;
  DType dtype = DType::f32;
  /// Numbers of elements, the same list on every rank. They may differ from each other, and may be zero.
  std::vector<int64_t> counts;
};

/// One operation on a list of buffers. Pieces lie in a buffer in rank order, with no gaps. Sums are of f32 or bf16,
/// and every rank that receives one gets the same bits.
struct Collective {
  using Kind = CollectiveKind;

  Kind kind = Kind::all_reduce;
  std::vector<Transfer> transfers;
  int peer = 0;
  std::string label;  ///< What it is for, such as a module's path. Errors quote it.
};

/// Moves data within a group of ranks. All of them start the same collectives in the same order, each from its own
/// thread, with the same labels; a send and its receive involve only their two ranks, and their labels may differ.
/// Ranks that send to each other start their sends and receives with no wait or other collective in between,
/// and finish a send before they start to receive a reply that depends on it.
class Communicator {
 public:
  using Ticket = uint64_t;

  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Starts `collective` behind the work queued on the compute stream. Only NCCL may wait here for the other ranks.
  /// The object and its buffers must stay as they are until the wait. Several may be in flight.
  virtual Ticket start(const Collective& collective) = 0;

  /// Once this returns, work queued on the compute stream sees the outputs and may overwrite the inputs. It needs the
  /// other ranks to have started the collective, not to wait for it, and tickets may be waited for in any order.
  /// Throws if the deadline passes, a peer has failed, or ranks disagree about the collective. An error
  /// from here or from `start` abandons all that is in flight, and ends the launch.
  virtual void wait(Ticket ticket, Deadline deadline) = 0;

  /// Called by every rank: a communicator over those that gave the same `color`, ordered by `key`.
  virtual std::unique_ptr<Communicator> split(int color, int key, Deadline deadline) = 0;

  /// False if the rank's own thread does the copying, so that there is nothing to gain by cutting work up to hide it.
  virtual bool runs_beside_compute() const { return true; }

  /// Whether AsyncTp::automatic cuts GEMMs into pieces, so that one piece travels while another is multiplied.
  virtual bool suits_async_tp() const { return runs_beside_compute(); }

  /// For an error between a start and its wait, before unwinding frees anything: once this returns, nobody touches
  /// the buffers of the collectives in flight. The communicator is then of no further use.
  virtual void abandon() noexcept {}

  /// Every rank's last call, on the communicator that the others were split from, when all has gone well.
  virtual void close(Deadline /*deadline*/) {}
};

/// A group of one rank, whose collectives are copies on `device`'s compute stream.
std::unique_ptr<Communicator> make_solo_communicator(Device& device);

}  // namespace weft
