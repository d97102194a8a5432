#include "weft/mesh/collective_checks.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/runtime/hash.h"
#include "weft/runtime/shape.h"

namespace weft::detail {
namespace {

using Kind = Collective::Kind;

size_t counts_expected(Kind kind, size_t size) {
  if (kind == Kind::all_to_all) return size * size;
  return kind == Kind::all_gather || kind == Kind::reduce_scatter ? size : 1;
}

/// "8", "4 x 8", "[8, 8, 5]" or "[6 x 8, 5, 0]"
std::string describe_counts(const std::vector<int64_t>& counts) {
  constexpr ptrdiff_t kShortestRun = 4;
  if (counts.size() == 1) return std::to_string(counts[0]);
  std::string text;
  for (auto next = counts.begin(); next != counts.end();) {
    const ptrdiff_t run = std::find_if(next, counts.end(), [&](int64_t count) { return count != *next; }) - next;
    if (run == std::ssize(counts)) return fmt::format("{} x {}", run, *next);
    text += text.empty() ? "" : ", ";
    text += run < kShortestRun ? std::to_string(*next) : fmt::format("{} x {}", run, *next);
    next += run < kShortestRun ? 1 : run;
  }
  return "[" + text + "]";
}

}  // namespace

void check_well_formed(const Collective& collective, int rank, int size) {
  const Kind kind = collective.kind;
  const int peer = collective.peer;
  if (kind == Kind::broadcast || is_point_to_point(kind)) {
    check(peer >= 0 && peer < size, "{}: there is no rank {} in a group of {}.", name_of(kind), peer, size);
    check(kind == Kind::broadcast || peer != rank, "{}: rank {} can't be its own peer.", name_of(kind), rank);
  }
  for (const Transfer& transfer : collective.transfers) {
    if (transfer.counts.size() != counts_expected(kind, size) || std::ranges::min(transfer.counts) < 0) {
      fail("{}: a group of {} takes {} counts, none negative, not {}.", name_of(kind), size,
           counts_expected(kind, size), to_string(transfer.counts));
    }
    check(transfer.dtype != DType::i32 || (kind != Kind::all_reduce && kind != Kind::reduce_scatter),
          "{}: sums are of f32 or bf16, not i32.", name_of(kind));
  }
}

std::string describe(const Collective& collective) {
  std::string text = name_of(collective.kind);
  if (collective.kind == Kind::broadcast) text += fmt::format(" from member {}", collective.peer);
  for (const Transfer& transfer : collective.transfers) {
    text += fmt::format("{} {} {}", &transfer == collective.transfers.data() ? " of" : ",",
                        describe_counts(transfer.counts), name_of(transfer.dtype));
  }
  return collective.label.empty() ? text : fmt::format(R"({} for "{}")", text, collective.label);
}

uint64_t fingerprint(const Collective& collective) {
  // A send and its receive differ in kind and peer, and may differ in label.
  auto hash = static_cast<uint64_t>(Kind::send);
  if (!is_point_to_point(collective.kind)) {
    hash = hash_combine(static_cast<uint64_t>(collective.kind), std::hash<std::string>()(collective.label));
  }
  if (collective.kind == Kind::broadcast) hash = hash_combine(hash, collective.peer);
  for (const Transfer& transfer : collective.transfers) {
    hash = hash_combine(hash, static_cast<uint64_t>(transfer.dtype));
    for (const int64_t count : transfer.counts) hash = hash_combine(hash, count);
  }
  return hash;
}

CollectiveSummary::CollectiveSummary(const Collective& collective) : fingerprint(detail::fingerprint(collective)) {
  describe(collective).copy(description, sizeof description - 1);
}

void check_agreement(int rank, const CollectiveSummary& started, int other_rank,
                     const CollectiveSummary& other_started) {
  if (started.fingerprint == other_started.fingerprint) return;
  if (other_rank < rank) return check_agreement(other_rank, other_started, rank, started);
  fail(
      "ranks disagree: rank {} started {}, but rank {} started {}. Every rank must run the same collectives in the "
      "same order.",
      rank, std::string_view(started.description), other_rank, std::string_view(other_started.description));
}

std::string describe_timeout(int rank, std::span<const int> awaited, const std::string& started) {
  std::string peers = awaited.size() == 1 ? "rank" : "ranks";
  for (const int& peer : awaited) peers += fmt::format("{} {}", &peer == awaited.data() ? "" : ",", peer);
  return fmt::format("rank {} timed out waiting for {} in {}. If ranks are only slow, raise the timeout.", rank, peers,
                     started);
}

std::string describe_early_return(int returned_rank, int rank, const std::string& started) {
  return fmt::format("rank {} has returned, but rank {} waits for it in {}. Every rank must run the same collectives.",
                     returned_rank, rank, started);
}

}  // namespace weft::detail
