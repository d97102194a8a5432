#include "weft/rpc/agent.h"

#include <algorithm>

#include "weft/runtime/bytes.h"
#include "weft/runtime/scope_exit.h"

namespace weft::rpc::detail {
namespace {

using weft::detail::format_bytes;
using weft::detail::ScopeExit;

/// How long `poll` goes on while calls keep arriving.
constexpr Seconds kLongestPoll(0.1);

}  // namespace

Agent::Agent(AgentSetup setup)
    : setup_(std::move(setup)), peers_(setup_.workers.size()), references_(*this, setup_.workers.size()) {
  for (int rank = 0; const WorkerInfo& info : setup_.workers) {
    check(ranks_.emplace(info.name, rank++).second, "rpc::launch: two workers are named \"{}\".", info.name);
  }
  for (const AnyFunction& function : setup_.functions) {
    const Definition*& entry = functions_[function.name()];
    check(entry == nullptr || entry == &function.definition(), "rpc::launch: two functions are named \"{}\".",
          function.name());
    entry = &function.definition();
  }
}

Agent::~Agent() {
  scheduler_.cancel();
  // A callback may hold the very future that it waits for.
  for (const auto& [id, call] : calls_) std::exchange(call.reply->callbacks, {});
}

Agent& Agent::of(const std::weak_ptr<Agent>& agent) {
  check(!agent.expired(), "a future or an RRef is of no use once its rpc::launch has returned.");
  return *agent.lock();
}

int Agent::rank_of(const std::string& name) const {
  const auto found = ranks_.find(name);
  if (found == ranks_.end()) fail("there is no worker \"{}\". The workers are: {}.", name, list_workers());
  return found->second;
}

int Agent::checked_rank(uint64_t rank) const {
  check(rank < peers_.size(), "a message names rank {}, but there are {} workers.", rank, peers_.size());
  return static_cast<int>(rank);
}

std::string Agent::list_workers() const {
  std::string text;
  for (size_t rank = 0; const WorkerInfo& info : setup_.workers) {
    ++rank;
    const bool last = rank == setup_.workers.size() || setup_.workers[rank].index == 0;
    if (info.index == 0) text += (text.empty() ? "" : ", ") + info.name;
    if (info.index > 0 && last) text += " to " + info.name;
  }
  return text;
}

void Agent::check_usable() const {
  check(std::this_thread::get_id() == thread_, "only the thread of worker \"{}\" may use it.", name_of(rank()));
  const weft::detail::Recorder& recorder = setup_.own_mesh.device().recorder();
  check(!recorder.recording() && !recorder.capturing(),
        "a remote call can't be part of a Trainer's step or of a recomputed module, since those are replayed. Call the "
        "model directly, and then rpc::backward and Optimizer::step.");
}

void Agent::send(int receiver, Message message) {
  // The failure of a cancelled task could reach its caller before the error that has ended the job, and hide that.
  if (is_lost(receiver) || scheduler_.cancelled()) return;
  has_sent_ = true;
  transport().send(receiver, std::move(message));
}

void Agent::send(int receiver, Message message, Payload payload) {
  const size_t size = Message::size_with(payload.bytes.size(), payload.blobs, payload.references.size());
  if (size > setup_.max_message_bytes) {
    fail("a message of {} is over the limit of {}. Send it in parts, or raise rpc::Options::max_message_bytes.",
         format_bytes(size), format_bytes(setup_.max_message_bytes));
  }
  if (is_lost(receiver)) return;
  for (const auto& reference : payload.references) {
    message.references.push_back(references_.hand_over(*reference, receiver));
  }
  message.bytes = std::move(payload.bytes);
  message.blobs = std::move(payload.blobs);
  send(receiver, std::move(message));
}

Payload Agent::unpack(Message& message) {
  Payload payload(*this);
  payload.bytes = std::move(message.bytes);
  payload.blobs = std::move(message.blobs);
  for (const ReferenceRecord& record : message.references) payload.references.push_back(references_.receive(record));
  return payload;
}

FutureState::Pointer Agent::call(Message::Kind kind, const Destination& to, const AnyFunction& function,
                                 Payload arguments, Decoder decode) {
  const int callee = rank_of(to.worker);
  const Seconds timeout = to.timeout.value_or(setup_.timeout);
  check(timeout.count() > 0, "the timeout of a call must be positive, not {} s.", timeout.count());
  const uint64_t id = next_id();
  const uint32_t level = scheduler_.level() + 1;
  const Deadline deadline = deadline_after(timeout);
  FutureState::Pointer reply = FutureState::pending(worker_);
  reply->is_reply = true;
  send(callee, {kind, level, id}, std::move(arguments));
  calls_.emplace(id, PendingCall{callee, function, timeout, deadline, decode, reply, level});
  deadlines_.emplace(deadline, id);
  if (is_lost(callee)) fail_call(id, CallError::Cause::worker_lost, peers_[callee].loss);
  return reply;
}

void Agent::complete(Message& reply) {
  Payload payload = unpack(reply);
  const auto call = calls_.find(reply.id);
  if (call == calls_.end()) return;  // It came after its deadline.
  if (reply.kind == Message::Kind::failure) return fail_call(reply.id, CallError::Cause::failed, payload.bytes);
  Value value;
  try {
    value = call->second.decode(payload);
  } catch (const std::exception& error) {
    return fail_call(reply.id, CallError::Cause::failed, fmt::format("its result can't be read: {}", error.what()));
  }
  finish_call(reply.id, std::move(value), nullptr);
}

void Agent::finish_call(uint64_t id, Value value, std::exception_ptr error) {
  const PendingCall call = std::move(calls_.extract(id).mapped());
  deadlines_.erase({call.deadline, id});
  // The callbacks are the user's code, so they become a task.
  std::vector<FutureState::Callback> callbacks = std::exchange(call.reply->callbacks, {});
  call.reply->finish(std::move(value), std::move(error));
  if (callbacks.empty()) return;
  scheduler_.add(call.level, [reply = call.reply, callbacks = std::move(callbacks)] {
    for (const FutureState::Callback& callback : callbacks) callback(*reply);
  });
}

void Agent::fail_call(uint64_t id, CallError::Cause cause, std::string_view detail) {
  const PendingCall& call = calls_.at(id);
  const std::string& callee = name_of(call.callee);
  const std::string message = fmt::format(R"("{}" failed on worker "{}": {})", call.function.name(), callee, detail);
  finish_call(id, nullptr, std::make_exception_ptr(CallError(message, cause, callee)));
}

void Agent::lose(int rank, const std::string& reason) {
  peers_[rank].loss = fmt::format("the worker has died, stopped or become unreachable: {}.", reason);
  std::vector<uint64_t> pending;
  for (const auto& [id, call] : calls_) {
    if (call.callee == rank) pending.push_back(id);
  }
  for (const uint64_t id : pending) fail_call(id, CallError::Cause::worker_lost, peers_[rank].loss);
  references_.forget_worker(rank);
}

void Agent::handle(Message message) {
  switch (message.kind) {
    case Message::Kind::call:
    case Message::Kind::create: return accept(message);
    case Message::Kind::reply:
    case Message::Kind::failure: return complete(message);
    case Message::Kind::retain:
      for (const ReferenceRecord& record : message.references) references_.retain(record, checked_rank(message.id));
      return;
    case Message::Kind::release:
      for (const ReferenceRecord& record : message.references) references_.release(record);
      return;
    case Message::Kind::idle: return peers_[message.sender].idle.push_back(message.id == 0);
    case Message::Kind::heartbeat: return;
    case Message::Kind::lost: return lose(message.sender, message.bytes);
  }
}

void Agent::step() {
  setup_.job->check();
  if (scheduler_.can_run()) {
    transport().copy_lent_memory();
    return scheduler_.run_one();
  }
  const Deadline deadline = deadlines_.empty() ? deadline_after(setup_.timeout) : deadlines_.begin()->first;
  std::optional<Message> message = transport().receive(scheduler_.first_limit(deadline));

  // A reply is judged by when it arrived, and not by when this thread got round to it.
  const Deadline reached = message ? message->arrival : Deadline::clock::now();
  while (!deadlines_.empty() && deadlines_.begin()->first <= reached) {
    const uint64_t id = deadlines_.begin()->second;
    fail_call(id, CallError::Cause::timed_out,
              fmt::format("there was no reply in {:g} s. If it is only slow, give the call a longer timeout.",
                          calls_.at(id).timeout.count()));
  }
  scheduler_.end_waits(reached, !message);
  if (message) handle(*std::move(message));
}

void Agent::give_way(const Wait& wait) {
  if (scheduler_.in_task()) return scheduler_.suspend();
  while (!wait.over()) step();
  transport().copy_lent_memory();
}

void Agent::wait_for(FutureState& future) {
  check_usable();
  // A call fails by itself at its deadline. This limit is for a Promise that nobody sets.
  while (!future.done) {
    Wait wait(scheduler_, deadline_after(setup_.timeout));
    future.waits.push_back(&wait);
    const ScopeExit leave([&] { std::erase(future.waits, &wait); });
    give_way(wait);
    if (!future.needs_promise()) continue;
    fail("worker \"{}\" waited {:g} s for a Promise that nothing has set.", name_of(rank()), setup_.timeout.count());
  }
}

void Agent::poll() {
  check_usable();
  Wait wait(scheduler_, deadline_after(kLongestPoll), /*is_poll=*/true);
  give_way(wait);
}

// Shutting down goes in rounds. In each, a worker waits until it has nothing to do, tells all the workers whether it
// has sent anything since the last round, and waits to hear the same from them. Messages arrive in order, so after a
// round in which nobody has, no message is on its way and nothing can cause another.
void Agent::shut_down() {
  const auto serve_until = [&](const auto& condition) {
    while (!condition()) step();
  };
  std::optional<int> unfinished_peer;
  for (bool all_quiet = false; !all_quiet;) {
    serve_until([&] { return calls_.empty() && scheduler_.idle(); });
    const Message idle{.kind = Message::Kind::idle, .id = has_sent_ ? 1U : 0U};
    for (int rank = 0; rank < std::ssize(peers_); ++rank) send(rank, idle);
    has_sent_ = false;

    all_quiet = true;
    for (PeerState& peer : peers_) {
      serve_until([&] { return !peer.idle.empty() || !peer.loss.empty(); });
      if (peer.idle.empty()) {
        unfinished_peer = static_cast<int>(&peer - peers_.data());
        continue;
      }
      all_quiet &= peer.idle.front();
      peer.idle.pop_front();
    }
  }
  if (unfinished_peer) {
    fail("worker \"{}\" did not finish: {}", name_of(*unfinished_peer), peers_[*unfinished_peer].loss);
  }
}

}  // namespace weft::rpc::detail
