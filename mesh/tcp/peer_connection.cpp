#include "weft/mesh/tcp/peer_connection.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace weft::detail::process {
namespace {

/// Called once both ends of `exchange` have started.
void match(PeerExchange& exchange, uint64_t peer_fingerprint) {
  if (peer_fingerprint != exchange.fingerprint) {
    exchange.disagreement = std::make_unique<std::array<CollectiveSummary, 2>>();
    auto& [own, theirs] = *exchange.disagreement;
    own = CollectiveSummary(*exchange.collective);
    exchange.outgoing = {{&own, sizeof own}};
    exchange.incoming = {{&theirs, sizeof theirs}};
  }
  exchange.matched = true;
  exchange.received = exchange.incoming.empty();
}

}  // namespace

uint64_t total_bytes(const std::vector<iovec>& buffers) {
  uint64_t bytes = 0;
  for (const iovec& buffer : buffers) bytes += buffer.iov_len;
  return bytes;
}

void PeerExchange::reset(uint64_t new_tag) {
  tag = new_tag;
  outgoing.clear();
  incoming.clear();
  announced = matched = sent = received = false;
  finished = false;
}

void PeerExchange::send(const void* data, size_t bytes) {
  if (bytes > 0) outgoing.push_back({const_cast<void*>(data), bytes});
}

void PeerExchange::receive(void* data, size_t bytes) {
  if (bytes > 0) incoming.push_back({data, bytes});
}

void PeerConnection::Remainder::clear() {
  buffers.clear();
  next = 0;
}

void PeerConnection::Remainder::drop_front(size_t bytes) {
  while (!empty() && bytes >= buffers[next].iov_len) bytes -= buffers[next++].iov_len;
  if (bytes > 0)
    buffers[next] = {static_cast<std::byte*>(buffers[next].iov_base) + bytes, buffers[next].iov_len - bytes};
}

PeerConnection::PeerConnection(Descriptor socket) : socket_(std::move(socket)) {
  active_.reserve(kReservedCollectives);
  early_frames_.reserve(kReservedCollectives);
  reading_.buffers.push_back({&incoming_frame_, sizeof(Frame)});
}

void PeerConnection::add(PeerExchange& exchange) {
  active_.push_back(&exchange);
  writing_.buffers.reserve(2 + exchange.outgoing.size());  // Whether both frames go with the data depends on timing.
  const auto early = std::ranges::find(early_frames_, exchange.tag, &Frame::tag);
  if (early == early_frames_.end()) return;
  match(exchange, early->value);
  early_frames_.erase(early);
}

void PeerConnection::note_events(uint32_t events) {
  readable_ |= (events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0;
  writable_ |= (events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) != 0;
}

PeerExchange* PeerConnection::advance() {
  while (true) {
    const auto done = std::ranges::find_if(active_, [](const PeerExchange* e) { return e->sent && e->received; });
    if (done != active_.end()) {
      PeerExchange* exchange = *done;
      active_.erase(done);
      exchange->finished = true;
      return exchange;
    }
    const bool wrote = write_some(), read = read_some();
    if (!wrote && !read) break;
  }
  // A peer may close as soon as it has done its part, so the loss counts only once all that it sent has been used.
  if (broken_) lost_ = true;
  return nullptr;
}

template <class Call>
bool PeerConnection::transfer(Remainder& remainder, bool& possible, const Call& call) {
  if (!possible) return false;
  msghdr message{};
  message.msg_iov = &remainder.buffers[remainder.next];
  message.msg_iovlen = std::min<size_t>(remainder.buffers.size() - remainder.next, IOV_MAX);
  const ssize_t moved = call(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (moved > 0) {
    remainder.drop_front(moved);
    return true;
  }
  broken_ |= moved == 0 || errno != EAGAIN;
  possible = false;
  return false;
}

bool PeerConnection::write_some() {
  if (writing_.empty() && !choose_next_write()) return false;
  if (!writing_.empty() && !transfer(writing_, writable_, sendmsg)) return false;
  if (writing_.empty() && sending_ != nullptr) std::exchange(sending_, nullptr)->sent = true;
  return true;
}

bool PeerConnection::choose_next_write() {
  const auto next =
      std::ranges::find_if(active_, [](const PeerExchange* e) { return e->matched ? !e->sent : !e->announced; });
  if (next == active_.end()) return false;
  PeerExchange& exchange = **next;
  writing_.clear();
  if (!std::exchange(exchange.announced, true)) {
    ready_frame_ = {Frame::Kind::ready, exchange.tag, exchange.fingerprint};
    writing_.buffers.push_back({&ready_frame_, sizeof(Frame)});
  }
  if (!exchange.matched) return true;
  sending_ = &exchange;
  if (exchange.outgoing.empty()) return true;
  data_frame_ = {Frame::Kind::data, exchange.tag, total_bytes(exchange.outgoing)};
  writing_.buffers.push_back({&data_frame_, sizeof(Frame)});
  writing_.buffers.insert(writing_.buffers.end(), exchange.outgoing.begin(), exchange.outgoing.end());
  return true;
}

bool PeerConnection::read_some() {
  if (!transfer(reading_, readable_, recvmsg)) return false;
  if (!reading_.empty()) return true;
  reading_.clear();
  if (receiving_ == nullptr) {
    handle_frame();
  } else {
    std::exchange(receiving_, nullptr)->received = true;
  }
  if (receiving_ == nullptr) {
    reading_.buffers.push_back({&incoming_frame_, sizeof(Frame)});
  } else {
    reading_.buffers = receiving_->incoming;
  }
  return true;
}

void PeerConnection::handle_frame() {
  const Frame& frame = incoming_frame_;
  const auto found = std::ranges::find(active_, frame.tag, &PeerExchange::tag);
  PeerExchange* exchange = found == active_.end() ? nullptr : *found;
  if (frame.kind == Frame::Kind::ready && exchange == nullptr) {
    early_frames_.push_back(frame);
  } else if (frame.kind == Frame::Kind::ready && !exchange->matched) {
    match(*exchange, frame.value);
  } else if (frame.kind == Frame::Kind::data && exchange != nullptr && exchange->matched && !exchange->received &&
             frame.value == total_bytes(exchange->incoming)) {
    receiving_ = exchange;
  } else {
    // The peer speaks another protocol. With the socket closed, every later read and write fails.
    socket_ = Descriptor();
    broken_ = true;
  }
}

}  // namespace weft::detail::process
