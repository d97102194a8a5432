#pragma once

#include <atomic>
#include <chrono>
#include <span>
#include <string>

namespace weft::detail {

/// "rank 3", or "ranks 0-2, 5", given ascending numbers.
std::string name_ranks(std::span<const int> ranks);

/// Tells the user of a long wait for other ranks, well before it times out. Each warning takes a wait twice as long as
/// the last did, so a job whose steps are merely slow prints only a few. Any thread may use it.
class Patience {
 public:
  /// One late rank holds up all the others, so only the first few ranks speak.
  static constexpr int kSpeakingRanks = 8;

  explicit Patience(double seconds = 10) : seconds_(seconds) {}

  /// Whether a wait that has lasted so long is worth a warning. It allocates nothing.
  bool runs_out(std::chrono::duration<double> waited) {
    double limit = seconds_;
    return waited.count() >= limit && seconds_.compare_exchange_strong(limit, 2 * waited.count());
  }

  /// If it runs out, prints that `rank` is waiting for the ranks that `awaited()` returns, in `activity()`.
  template <class Ranks, class Activity>
  void warn(int rank, std::chrono::duration<double> waited, const Ranks& awaited, const Activity& activity) {
    if (rank < kSpeakingRanks && runs_out(waited)) print_warning(rank, waited.count(), awaited(), activity());
  }

 private:
  static void print_warning(int rank, double seconds, std::span<const int> awaited, const std::string& activity);

  std::atomic<double> seconds_;
};

}  // namespace weft::detail
