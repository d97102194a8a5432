#include "weft/mesh/tcp/tcp_collective.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "weft/mesh/sum.h"
#include "weft/runtime/error.h"

namespace weft::detail::process {
namespace {

constexpr int kAll = TransferSegment::kEveryRank;

/// Up to this size, an all-reduce in one round beats one in two rounds that move less.
constexpr size_t kMaxOneRoundBytes = 128 << 10;

/// How often a waiting rank looks at the job, its connections and its deadline.
constexpr std::chrono::milliseconds kCheckPeriod(50);
/// A rank that fails closes its connections too. Its own error says more, so it is given this long to arrive.
constexpr int kChecksBeforeBlamingPeer = 10;

/// Rounded up, so that a term of f32 may follow one of bf16.
size_t scratch_for(size_t term_bytes) { return round_up(term_bytes, alignof(float)); }

/// Whether `member` is at `end`, which is a segment's `from` or `to`.
bool includes(int end, int member) { return end == kAll || end == member; }

}  // namespace

template <class Visit>
void TcpCollective::for_each_peer(const Visit& visit) const {
  // Each member begins with its own neighbour, so that they don't all write to the same one at once.
  for (int step = 1; step < group_.size(); ++step) visit((group_.self + step) % group_.size());
}

template <class Visit>
void TcpCollective::place_terms(const Sum& sum, std::byte*& scratch, const Visit& visit) const {
  // One term is received into the output, unless this member's own term is there. A group of two then needs no scratch.
  bool output_is_free = sum.output != sum.own_term;
  for_each_peer([&](int member) {
    if (std::exchange(output_is_free, false)) return visit(member, sum.output);
    visit(member, std::exchange(scratch, scratch + scratch_for(sum.count * size_of(sum.dtype))));
  });
}

PeerExchange& TcpCollective::exchange_with(int member) {
  return exchanges_[(member - group_.self + group_.size()) % group_.size() - 1];
}

std::span<PeerExchange> TcpCollective::exchanges() {
  if (is_point_to_point(collective_->kind)) return {&exchange_with(collective_->peer), 1};
  return exchanges_;
}

void TcpCollective::start(const Collective& collective, uint64_t tag) {
  collective_ = &collective;
  in_second_round_ = false;
  find_segments(collective, group_.self, group_.size(), segments_);
  const uint64_t own_fingerprint = fingerprint(collective);
  for_each_peer([&](int member) {
    PeerExchange& exchange = exchange_with(member);
    exchange.reset(tag);
    exchange.collective = &collective;
    exchange.fingerprint = own_fingerprint;
    exchange.peer = group_.ranks[member];
  });
  plan_receives();
  plan_sends();
  group_.transport->post(*this);
  copy_own_parts();
}

void TcpCollective::plan_receives() {
  sums_.clear();
  size_t scratch_bytes = 0;
  for (const TransferSegment& segment : segments_) {
    if (segment.from != kAll || !includes(segment.to, group_.self)) continue;
    const TransferSegment part = part_of(segment, group_.self);
    sums_.push_back({input_of(part), output_of(part), part.count, collective_->transfers[part.transfer].dtype});
    scratch_bytes += scratch_for(bytes_of(part)) * (group_.size() - (input_of(part) == output_of(part) ? 1 : 2));
  }
  if (scratch_.size() < scratch_bytes) scratch_ = std::vector<std::byte>(scratch_bytes);

  // A collective is all sums or all copies, so each peer's buffers come in the order in which it sends them.
  std::byte* scratch = scratch_.data();
  for (const Sum& sum : sums_) {
    place_terms(sum, scratch, [&](int member, std::byte* term) {
      exchange_with(member).receive(term, sum.count * size_of(sum.dtype));
    });
  }
  for (const TransferSegment& segment : segments_) {
    if (segment.from == kAll || segment.from == group_.self || !includes(segment.to, group_.self)) continue;
    exchange_with(segment.from).receive(output_of(segment), bytes_of(segment));
  }
}

void TcpCollective::plan_sends() {
  for (const TransferSegment& segment : segments_) {
    if (!includes(segment.from, group_.self)) continue;
    for_each_peer([&](int member) {
      const TransferSegment part = part_of(segment, member);
      if (includes(segment.to, member)) exchange_with(member).send(input_of(part), bytes_of(part));
    });
  }
}

void TcpCollective::copy_own_parts() const {
  for (const TransferSegment& segment : segments_) {
    if (segment.from == group_.self && includes(segment.to, group_.self) && output_of(segment) != input_of(segment)) {
      std::memcpy(output_of(segment), input_of(segment), bytes_of(segment));
    }
  }
}

bool TcpCollective::finish_round() {
  const auto disagrees = [](const PeerExchange& exchange) { return exchange.disagreement != nullptr; };
  if (in_second_round_ || std::ranges::any_of(exchanges(), disagrees)) return false;
  add_up();
  in_second_round_ = std::ranges::any_of(segments_, [&](const auto& segment) { return takes_two_rounds(segment); });
  if (in_second_round_) plan_second_round();
  return in_second_round_;
}

void TcpCollective::add_up() {
  std::byte* scratch = scratch_.data();
  for (const Sum& sum : sums_) {
    terms_.assign(group_.size(), sum.own_term);
    place_terms(sum, scratch, [&](int member, const std::byte* term) { terms_[member] = term; });
    sum_in_order(terms_, sum.output, sum.count, sum.dtype);
  }
}

void TcpCollective::plan_second_round() {
  for_each_peer([&](int member) {
    PeerExchange& exchange = exchange_with(member);
    exchange.reset(~exchange.tag);
    for (const TransferSegment& segment : segments_) {
      if (!takes_two_rounds(segment)) continue;
      const TransferSegment own = part_of(segment, group_.self), theirs = part_of(segment, member);
      exchange.send(output_of(own), bytes_of(own));
      exchange.receive(output_of(theirs), bytes_of(theirs));
    }
  });
}

void TcpCollective::wait(Deadline deadline) {
  Transport& transport = *group_.transport;
  const int rank = group_.ranks[group_.self];
  const Deadline start = Deadline::clock::now();
  for (int checks_since_loss = 0; !transport.wait_for(*this, kCheckPeriod);) {
    group_.job->check();
    const auto is_lost = [&](const PeerExchange& exchange) {
      return transport.lost_connection_to(exchange.peer) && !exchange.finished;
    };
    const std::span<PeerExchange> all = exchanges();
    if (const auto lost = std::ranges::find_if(all, is_lost); lost != all.end()) {
      if (++checks_since_loss <= kChecksBeforeBlamingPeer) continue;
      const std::string started = describe(*collective_);
      check(!group_.job->has_returned(lost->peer), "{}", describe_early_return(lost->peer, rank, started));
      fail("rank {} lost its connection to rank {} in {}. That rank has died or returned.", rank, lost->peer, started);
    }
    group_.job->patience().warn(
        rank, Deadline::clock::now() - start, [&] { return awaited_ranks(); }, [&] { return describe(*collective_); });
    if (Deadline::clock::now() < deadline) continue;
    // If no rank is awaited, the transport is only adding up.
    const std::vector<int> awaited = awaited_ranks();
    check(awaited.empty(), "{}", describe_timeout(rank, awaited, describe(*collective_)));
  }
  for (const PeerExchange& exchange : exchanges()) {
    if (!exchange.disagreement) continue;
    auto& [own, theirs] = *exchange.disagreement;
    theirs.description[sizeof theirs.description - 1] = '\0';  // It came over the network.
    check_agreement(rank, own, exchange.peer, theirs);
  }
  collective_ = nullptr;
}

std::vector<int> TcpCollective::awaited_ranks() {
  std::vector<int> ranks;
  for (const PeerExchange& exchange : exchanges()) {
    if (!exchange.finished) ranks.push_back(exchange.peer);
  }
  std::ranges::sort(ranks);
  return ranks;
}

bool TcpCollective::takes_two_rounds(const TransferSegment& segment) const {
  return segment.from == kAll && segment.to == kAll && group_.size() > 2 && bytes_of(segment) > kMaxOneRoundBytes;
}

TransferSegment TcpCollective::part_of(const TransferSegment& segment, int member) const {
  if (!takes_two_rounds(segment)) return segment;
  const int64_t begin = segment.count * member / group_.size(), end = segment.count * (member + 1) / group_.size();
  const int64_t offset = begin * size_of(collective_->transfers[segment.transfer].dtype);
  return {segment.transfer, kAll, member, end - begin, offset, offset};
}

const std::byte* TcpCollective::input_of(const TransferSegment& segment) const {
  return static_cast<const std::byte*>(collective_->transfers[segment.transfer].input) + segment.input_offset;
}

std::byte* TcpCollective::output_of(const TransferSegment& segment) const {
  return static_cast<std::byte*>(collective_->transfers[segment.transfer].output) + segment.output_offset;
}

size_t TcpCollective::bytes_of(const TransferSegment& segment) const {
  return segment.count * size_of(collective_->transfers[segment.transfer].dtype);
}

}  // namespace weft::detail::process
