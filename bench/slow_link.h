#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "weft/mesh/communicator.h"
#include "weft/runtime/error.h"

namespace weft::bench {

/// When the last of a group's threads started each of its collectives.
struct StartTimes {
  std::mutex mutex;
  std::deque<Deadline> latest;
};

/// Makes a communicator as slow as a link that carries one collective at a time, at a fixed rate, from when every rank
/// has started it. The delay uses no CPU, like a network's.
class SlowLink final : public Communicator {
 public:
  SlowLink(Communicator& inner, StartTimes& starts) : inner_(inner), starts_(starts) {}

  double seconds_per_byte = 0;
  double bytes_carried = 0;  ///< Sent by a rank, on average, in a ring.

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  void abandon() noexcept override { inner_.abandon(); }
  std::unique_ptr<Communicator> split(int /*color*/, int /*key*/, Deadline /*deadline*/) override {
    fail("--slow-link needs a mesh of one axis.");
  }

  Ticket start(const Collective& collective) override {
    const double bytes = bytes_of(collective);
    bytes_carried += bytes;
    const size_t index = durations_.size();
    durations_.emplace_back(bytes * seconds_per_byte);
    {
      const std::lock_guard lock(starts_.mutex);
      starts_.latest.resize(std::max(starts_.latest.size(), index + 1));
      starts_.latest[index] = std::chrono::steady_clock::now();
    }
    const Ticket ticket = inner_.start(collective);
    indices_[ticket] = index;
    return ticket;
  }

  void wait(Ticket ticket, Deadline deadline) override {
    inner_.wait(ticket, deadline);
    const size_t index = indices_.at(ticket);
    while (finishes_.size() <= index) {
      const std::lock_guard lock(starts_.mutex);
      const size_t next = finishes_.size();
      const Deadline begins = std::max(starts_.latest[next], next > 0 ? finishes_.back() : Deadline{});
      finishes_.push_back(begins + std::chrono::duration_cast<Deadline::duration>(durations_[next]));
    }
    std::this_thread::sleep_until(finishes_[index]);
  }

 private:
  double bytes_of(const Collective& collective) const {
    const double ranks = size();
    double bytes = 0;
    for (const Transfer& transfer : collective.transfers) {
      int64_t elements = std::reduce(transfer.counts.begin(), transfer.counts.end());
      const bool all_to_all = collective.kind == Collective::Kind::all_to_all;
      for (int rank = 0; all_to_all && rank < size(); ++rank) elements -= transfer.counts[rank * size() + rank];
      const double passes = collective.kind == Collective::Kind::all_reduce ? 2 : 1;
      bytes += elements * size_of(transfer.dtype) * (all_to_all ? 1 : passes * (ranks - 1)) / ranks;
    }
    return bytes;
  }

  Communicator& inner_;
  StartTimes& starts_;
  std::deque<std::chrono::duration<double>> durations_;
  std::deque<Deadline> finishes_;
  std::map<Ticket, size_t> indices_;
};

}  // namespace weft::bench
