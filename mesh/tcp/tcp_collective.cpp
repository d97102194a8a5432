#include "weft/mesh/tcp/tcp_collective.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "weft/mesh/sum.h"
#include "weft/runtime/error.h"

namespace weft::process {
namespace {

constexpr int kAll = TransferSegment::kEveryRank;
/// Up to this size, an all-reduce in one round beats one in two rounds that move less.
constexpr size_t kMaxOneRoundBytes = 128 << 10;

/// Rounded up, so that a term of f32 may follow one of bf16.
size_t scratch_for(size_t term_bytes) { return round_up(term_bytes, alignof(float)); }

bool includes(int end, int member) { return end == kAll || end == member; }

}  // namespace

template <class Visit>
void TcpCollective::for_each_peer(const Visit& visit) const {
  // Each member begins with its own neighbour, so that they don't all write to one at once.
  for (int step = 1; step < group_.size(); ++step) visit((group_.self + step) % group_.size());
}

template <class Visit>
void TcpCollective::place_terms(const Sum& sum, std::byte*& scratch, const Visit& visit) const {
  // One term lands in the output, so a group of two needs no scratch.
  bool output_is_free = sum.output != sum.own;
  for_each_peer([&](int member) {
    const bool in_output = std::exchange(output_is_free, false);
    visit(member,
          in_output ? sum.output : std::exchange(scratch, scratch + scratch_for(sum.count * size_of(sum.dtype))));
  });
}

void TcpCollective::start(const Collective& collective, uint64_t tag) {
  collective_ = &collective;
  find_segments(collective, group_.self, group_.size(), segments_);
  exchange_headers(tag);
  post_receives();
  post_sends();
  group_.transport->flush();
  copy_own_parts();
  if (std::ranges::any_of(segments_, [&](const TransferSegment& segment) { return is_shared(segment); })) {
    relay_ = std::async(std::launch::async, [this] { finish(Deadline::max()); });
  }
}

void TcpCollective::exchange_headers(uint64_t tag) {
  CollectiveSummary& own = headers_[group_.self] = CollectiveSummary(*collective_);
  data_tag_ = hash_combine(tag, own.fingerprint);
  for_each_peer([&](int member) {
    headers_[member].fingerprint = own.fingerprint;
    if (is_point_to_point(collective_->kind) && member != collective_->peer) return;
    const int rank = group_.ranks[member];
    header_messages_.push_back({member, group_.transport->receive(rank, tag, &headers_[member], sizeof own)});
    header_messages_.push_back({member, group_.transport->send(rank, tag, &own, sizeof own)});
  });
}

void TcpCollective::post_receives() {
  sums_.clear();
  size_t scratch_bytes = 0;
  for (const TransferSegment& segment : segments_) {
    if (segment.from != kAll || !includes(segment.to, group_.self)) continue;
    const TransferSegment part = part_of(segment, group_.self);
    sums_.push_back({input_of(part), output_of(part), part.count, collective_->transfers[part.transfer].dtype});
    scratch_bytes += scratch_for(bytes_of(part)) * (group_.size() - (input_of(part) == output_of(part) ? 1 : 2));
  }
  if (scratch_.size() < scratch_bytes) scratch_ = std::vector<std::byte>(scratch_bytes);

  std::byte* scratch = scratch_.data();
  for (const Sum& sum : sums_) {
    place_terms(sum, scratch,
                [&](int member, std::byte* term) { receive(member, term, sum.count * size_of(sum.dtype)); });
  }
  for (const TransferSegment& segment : segments_) {
    if (segment.from == kAll || segment.from == group_.self || !includes(segment.to, group_.self)) continue;
    receive(segment.from, output_of(segment), bytes_of(segment));
  }
}

void TcpCollective::post_sends() {
  for (const TransferSegment& segment : segments_) {
    if (!includes(segment.from, group_.self)) continue;
    for_each_peer([&](int member) {
      const TransferSegment part = part_of(segment, member);
      if (includes(segment.to, member)) send(member, input_of(part), bytes_of(part));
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

void TcpCollective::wait(Deadline deadline) {
  if (!relay_.valid()) {
    finish(deadline);
  } else if (relay_.wait_until(deadline) == std::future_status::ready) {
    relay_.get();
  } else {
    give_up(Transport::Outcome::timed_out, awaited_);
  }
  collective_ = nullptr;
}

void TcpCollective::finish(Deadline deadline) {
  await(header_messages_, deadline);
  for_each_peer([&](int member) {
    check_agreement(group_.ranks[group_.self], headers_[group_.self], group_.ranks[member], headers_[member]);
  });
  await(data_messages_, deadline);

  std::byte* scratch = scratch_.data();
  for (const Sum& sum : sums_) {
    terms_.assign(group_.size(), sum.own);
    place_terms(sum, scratch, [&](int member, const std::byte* term) { terms_[member] = term; });
    sum_in_order(terms_, sum.output, sum.count, sum.dtype);
  }
  share_sums(deadline);
}

void TcpCollective::share_sums(Deadline deadline) {
  for (const TransferSegment& segment : segments_) {
    if (!is_shared(segment)) continue;
    const TransferSegment own = part_of(segment, group_.self);
    for_each_peer([&](int member) {
      const TransferSegment theirs = part_of(segment, member);
      receive(member, output_of(theirs), bytes_of(theirs));
      send(member, output_of(own), bytes_of(own));
    });
    group_.transport->flush();
  }
  await(data_messages_, deadline);
}

bool TcpCollective::is_shared(const TransferSegment& segment) const {
  return segment.from == kAll && segment.to == kAll && group_.size() > 2 && bytes_of(segment) > kMaxOneRoundBytes;
}

TransferSegment TcpCollective::part_of(const TransferSegment& segment, int member) const {
  if (!is_shared(segment)) return segment;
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

void TcpCollective::send(int member, const void* data, size_t bytes) {
  data_messages_.push_back({member, group_.transport->send(group_.ranks[member], data_tag_, data, bytes)});
}

void TcpCollective::receive(int member, void* data, size_t bytes) {
  data_messages_.push_back({member, group_.transport->receive(group_.ranks[member], data_tag_, data, bytes)});
}

void TcpCollective::await(std::vector<Pending>& messages, Deadline deadline) {
  // Last first: the earlier ones have mostly finished by then, so the thread sleeps once.
  for (; !messages.empty(); messages.pop_back()) {
    awaited_ = messages.back().member;
    const Transport::Outcome outcome = messages.back().message->wait(deadline);
    if (outcome != Transport::Outcome::done) give_up(outcome, awaited_);
  }
}

void TcpCollective::give_up(Transport::Outcome outcome, int member) const {
  const int rank = group_.ranks[group_.self], peer = group_.ranks[member];
  const std::string started = headers_[group_.self].description;
  if (group_.job->has_returned(peer)) group_.job->throw_error(describe_early_return(peer, rank, started));
  if (outcome == Transport::Outcome::timed_out) group_.job->throw_error(describe_timeout(rank, {&peer, 1}, started));
  group_.job->throw_error(fmt::format("rank {} lost its connection to rank {} in {}. That rank has died or returned.",
                                      rank, peer, started));
}

}  // namespace weft::process
