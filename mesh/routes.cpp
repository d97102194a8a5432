#include "weft/mesh/routes.h"

#include <algorithm>

#include "weft/runtime/error.h"
#include "weft/runtime/shape.h"

namespace weft {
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

void find_routes(const Collective& collective, int rank, int size, std::vector<Route>& routes) {
  constexpr int kAll = Route::kEveryRank;
  routes.clear();
  for (size_t index = 0; index < collective.transfers.size(); ++index) {
    const Transfer& transfer = collective.transfers[index];
    const std::vector<int64_t>& counts = transfer.counts;
    const auto add = [&](int from, int to, int64_t count, int64_t read_at = 0, int64_t write_at = 0) {
      const int64_t width = size_of(transfer.dtype);
      if (count > 0) routes.push_back({index, from, to, count, read_at * width, write_at * width});
    };
    int64_t before = 0;
    switch (collective.kind) {
      case Kind::all_gather:
        for (int from = 0; from < size; before += counts[from++]) add(from, kAll, counts[from], 0, before);
        break;
      case Kind::reduce_scatter:
        for (int to = 0; to < size; before += counts[to++]) add(kAll, to, counts[to], before);
        break;
      case Kind::all_to_all:
        for (int pair = 0; pair < size * size; ++pair) {
          const int from = pair / size, to = pair % size;
          before = to == 0 ? 0 : before + counts[pair - 1];
          int64_t received = 0;
          for (int earlier = to; earlier < pair; earlier += size) received += counts[earlier];
          add(from, to, counts[pair], before, received);
        }
        break;
      case Kind::all_reduce: add(kAll, kAll, counts[0]); break;
      case Kind::broadcast: add(collective.peer, kAll, counts[0]); break;
      case Kind::send: add(rank, collective.peer, counts[0]); break;
      case Kind::receive: add(collective.peer, rank, counts[0]); break;
    }
  }
}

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

bool agree(const Collective& a, const Collective& b) {
  const auto same_extents = [](const Transfer& x, const Transfer& y) {
    return x.dtype == y.dtype && x.counts == y.counts;
  };
  if (!std::ranges::equal(a.transfers, b.transfers, same_extents)) return false;
  if (is_point_to_point(a.kind)) return is_point_to_point(b.kind);
  return a.kind == b.kind && a.label == b.label && (a.kind != Kind::broadcast || a.peer == b.peer);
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

std::string describe_mismatch(int rank, const std::string& started, int other_rank, const std::string& other_started) {
  return fmt::format(
      "ranks disagree: rank {} started {}, but rank {} started {}. Every rank must run the same collectives in the "
      "same "
      "order.",
      rank, started, other_rank, other_started);
}

std::string describe_timeout(int rank, std::span<const int> awaited, const std::string& started) {
  std::string peers = awaited.size() == 1 ? "rank" : "ranks";
  for (const int& peer : awaited) peers += fmt::format("{} {}", &peer == awaited.data() ? "" : ",", peer);
  return fmt::format("rank {} timed out waiting for {} in {}. If ranks are only slow, raise the timeout.", rank, peers,
                     started);
}

std::string describe_desertion(int returned_rank, int rank, const std::string& started) {
  return fmt::format("rank {} has returned, but rank {} waits for it in {}. Every rank must run the same collectives.",
                     returned_rank, rank, started);
}

}  // namespace weft
