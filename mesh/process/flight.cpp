#include "weft/mesh/process/flight.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "weft/mesh/sum.h"
#include "weft/runtime/error.h"

namespace weft::process {
namespace {

constexpr int kAll = Route::kEveryRank;
/// Up to this size, an all-reduce in one round beats one in two rounds that move less.
constexpr size_t kMaxOneRoundBytes = 128 << 10;

/// Rounded up, so that a term of f32 may follow one of bf16.
size_t scratch_for(size_t term_bytes) { return round_up(term_bytes, alignof(float)); }

bool includes(int end, int member) { return end == kAll || end == member; }

uint64_t fingerprint(const Collective& collective, const std::string& description) {
  if (!is_point_to_point(collective.kind)) return std::hash<std::string>()(description);
  return std::hash<std::string>()(describe({.transfers = collective.transfers}));
}

}  // namespace

uint64_t mix(uint64_t tag, uint64_t salt) {
  const uint64_t both[] = {tag, salt};
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(both), sizeof both});
}

template <class Visit>
void Flight::for_each_peer(const Visit& visit) const {
  // Each member begins with its own neighbour, so that they don't all write to one at once.
  for (int step = 1; step < group_.size(); ++step) visit((group_.self + step) % group_.size());
}

template <class Visit>
void Flight::place_terms(const Sum& sum, std::byte*& scratch, const Visit& visit) const {
  // One term lands in the output, so a group of two needs no scratch.
  bool output_is_free = sum.output != sum.own;
  for_each_peer([&](int member) {
    const bool in_output = std::exchange(output_is_free, false);
    visit(member,
          in_output ? sum.output : std::exchange(scratch, scratch + scratch_for(sum.count * size_of(sum.dtype))));
  });
}

void Flight::start(const Collective& collective, uint64_t tag) {
  collective_ = &collective;
  find_routes(collective, group_.self, group_.size(), routes_);
  exchange_headers(tag);
  post_receives();
  post_sends();
  group_.transport->flush();
  copy_own_parts();
  if (std::ranges::any_of(routes_, [&](const Route& route) { return is_shared(route); })) {
    relay_ = std::async(std::launch::async, [this] { finish(Deadline::max()); });
  }
}

void Flight::exchange_headers(uint64_t tag) {
  const std::string description = describe(*collective_);
  Header& own = headers_[group_.self];
  own.fingerprint = fingerprint(*collective_, description);
  const size_t length = description.copy(own.description, sizeof own.description - 1);
  own.description[length] = '\0';
  data_tag_ = mix(tag, own.fingerprint);
  for_each_peer([&](int member) {
    headers_[member].fingerprint = own.fingerprint;
    if (is_point_to_point(collective_->kind) && member != collective_->peer) return;
    const int rank = group_.ranks[member];
    header_messages_.push_back({member, group_.transport->receive(rank, tag, &headers_[member], sizeof(Header))});
    header_messages_.push_back({member, group_.transport->send(rank, tag, &own, sizeof own.fingerprint + length + 1)});
  });
}

void Flight::post_receives() {
  sums_.clear();
  size_t scratch_bytes = 0;
  for (const Route& route : routes_) {
    if (route.from != kAll || !includes(route.to, group_.self)) continue;
    const Route part = part_of(route, group_.self);
    sums_.push_back({input_of(part), output_of(part), part.count, collective_->transfers[part.transfer].dtype});
    scratch_bytes += scratch_for(bytes_of(part)) * (group_.size() - (input_of(part) == output_of(part) ? 1 : 2));
  }
  if (scratch_.size() < scratch_bytes) scratch_ = std::vector<std::byte>(scratch_bytes);

  std::byte* scratch = scratch_.data();
  for (const Sum& sum : sums_) {
    place_terms(sum, scratch,
                [&](int member, std::byte* term) { receive(member, term, sum.count * size_of(sum.dtype)); });
  }
  for (const Route& route : routes_) {
    if (route.from == kAll || route.from == group_.self || !includes(route.to, group_.self)) continue;
    receive(route.from, output_of(route), bytes_of(route));
  }
}

void Flight::post_sends() {
  for (const Route& route : routes_) {
    if (!includes(route.from, group_.self)) continue;
    for_each_peer([&](int member) {
      const Route part = part_of(route, member);
      if (includes(route.to, member)) send(member, input_of(part), bytes_of(part));
    });
  }
}

void Flight::copy_own_parts() const {
  for (const Route& route : routes_) {
    if (route.from == group_.self && includes(route.to, group_.self) && output_of(route) != input_of(route)) {
      std::memcpy(output_of(route), input_of(route), bytes_of(route));
    }
  }
}

void Flight::wait(Deadline deadline) {
  if (!relay_.valid()) {
    finish(deadline);
  } else if (relay_.wait_until(deadline) == std::future_status::ready) {
    relay_.get();
  } else {
    give_up(Transport::Outcome::timed_out, awaited_);
  }
  collective_ = nullptr;
}

void Flight::finish(Deadline deadline) {
  await(header_messages_, deadline);
  for_each_peer([&](int member) {
    if (headers_[member].fingerprint == headers_[group_.self].fingerprint) return;
    const auto [first, second] = std::minmax(member, group_.self);
    group_.job->fail(describe_mismatch(group_.ranks[first], headers_[first].description, group_.ranks[second],
                                       headers_[second].description));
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

void Flight::share_sums(Deadline deadline) {
  for (const Route& route : routes_) {
    if (!is_shared(route)) continue;
    const Route own = part_of(route, group_.self);
    for_each_peer([&](int member) {
      const Route theirs = part_of(route, member);
      receive(member, output_of(theirs), bytes_of(theirs));
      send(member, output_of(own), bytes_of(own));
    });
    group_.transport->flush();
  }
  await(data_messages_, deadline);
}

bool Flight::is_shared(const Route& route) const {
  return route.from == kAll && route.to == kAll && group_.size() > 2 && bytes_of(route) > kMaxOneRoundBytes;
}

Route Flight::part_of(const Route& route, int member) const {
  if (!is_shared(route)) return route;
  const int64_t begin = route.count * member / group_.size(), end = route.count * (member + 1) / group_.size();
  const int64_t offset = begin * size_of(collective_->transfers[route.transfer].dtype);
  return {route.transfer, kAll, member, end - begin, offset, offset};
}

const std::byte* Flight::input_of(const Route& route) const {
  return static_cast<const std::byte*>(collective_->transfers[route.transfer].input) + route.input_offset;
}

std::byte* Flight::output_of(const Route& route) const {
  return static_cast<std::byte*>(collective_->transfers[route.transfer].output) + route.output_offset;
}

size_t Flight::bytes_of(const Route& route) const {
  return route.count * size_of(collective_->transfers[route.transfer].dtype);
}

void Flight::send(int member, const void* data, size_t bytes) {
  data_messages_.push_back({member, group_.transport->send(group_.ranks[member], data_tag_, data, bytes)});
}

void Flight::receive(int member, void* data, size_t bytes) {
  data_messages_.push_back({member, group_.transport->receive(group_.ranks[member], data_tag_, data, bytes)});
}

void Flight::await(std::vector<Pending>& messages, Deadline deadline) {
  // Last first: the earlier ones have mostly finished by then, so the thread sleeps once.
  for (; !messages.empty(); messages.pop_back()) {
    awaited_ = messages.back().member;
    const Transport::Outcome outcome = messages.back().message->wait(deadline);
    if (outcome != Transport::Outcome::done) give_up(outcome, awaited_);
  }
}

void Flight::give_up(Transport::Outcome outcome, int member) const {
  const int rank = group_.ranks[group_.self], peer = group_.ranks[member];
  const std::string started = headers_[group_.self].description;
  if (group_.job->has_returned(peer)) group_.job->fail(describe_desertion(peer, rank, started));
  if (outcome == Transport::Outcome::timed_out) group_.job->fail(describe_timeout(rank, {&peer, 1}, started));
  group_.job->fail(fmt::format("rank {} lost its connection to rank {} in {}. That rank has died or returned.", rank,
                               peer, started));
}

}  // namespace weft::process
