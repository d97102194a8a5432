#pragma once

#include <set>
#include <thread>

#include "weft/rpc/references.h"
#include "weft/rpc/scheduler.h"
#include "weft/rpc/transport.h"
#include "weft/rpc/worker.h"

namespace weft::rpc::detail {

class Pass;

struct WorkerInfo {
  std::string name, role;
  int index = 0;
};

struct AgentSetup {
  std::vector<WorkerInfo> workers;  ///< By rank.
  int rank = 0;
  DeviceMesh mesh, own_mesh;
  std::vector<AnyFunction> functions;
  Seconds timeout{};
  size_t max_message_bytes = 0;
  std::shared_ptr<weft::detail::Job> job;
  std::shared_ptr<Transport> transport;
};

/// The event loop behind a Worker. It takes messages in the order of their arrival, and turns those that lead to the
/// user's code into tasks. All of it runs on the worker's thread, inside that thread's waits. agent.cpp has the loop
/// and the caller's side of a call, and serve.cpp has the callee's side.
class Agent : public std::enable_shared_from_this<Agent> {
 public:
  explicit Agent(AgentSetup setup);
  ~Agent();

  /// Throws if the agent's launch has ended.
  static Agent& of(const std::weak_ptr<Agent>& agent);

  const AgentSetup& setup() const { return setup_; }
  Worker& worker() { return worker_; }
  References& references() { return references_; }
  Transport& transport() { return *setup_.transport; }
  /// This worker's parts of the backward passes that have reached it, by their ids.
  std::unordered_map<uint64_t, std::weak_ptr<Pass>>& passes() { return passes_; }
  Usage usage() const { return {references_.owned(), references_.held(), calls_.size()}; }

  int rank() const { return setup_.rank; }
  int rank_of(const std::string& name) const;
  /// For a rank that came in a message.
  int checked_rank(uint64_t rank) const;
  const std::string& name_of(int rank) const { return setup_.workers[rank].name; }
  std::string list_workers() const;
  bool is_lost(int rank) const { return !peers_[rank].loss.empty(); }

  /// A number that no worker has returned before, and that is larger than this one's last.
  uint64_t next_id() { return static_cast<uint64_t>(rank()) << kIdBits | ++ids_; }
  int issuer_of(uint64_t id) const { return checked_rank(id >> kIdBits); }

  /// Throws unless calls can be made or served from here: on the worker's thread, and outside any recording.
  void check_usable() const;
  /// Sends a call. Tensors may be left lent to the transport, so wait or have it copy them before going on.
  FutureState::Pointer call(Message::Kind kind, const Destination& to, const AnyFunction& function, Payload arguments,
                            Decoder decode);
  void send(int receiver, Message message);

  void wait_for(FutureState& future);
  void poll();
  /// Serves until all the workers have called this and no call is left. Then throws if any worker was lost.
  void shut_down();

 private:
  static constexpr int kIdBits = 44;

  struct PendingCall {
    int callee;
    AnyFunction function;
    Seconds timeout;
    Deadline deadline;
    Decoder decode;
    FutureState::Pointer reply;
    uint32_t level;
  };
  /// Whom to answer, and where a result is to be kept.
  struct Request {
    int caller;
    uint64_t id;
    std::shared_ptr<Reference> result;
  };
  struct PeerState {
    std::string loss;       ///< Why it counts as lost, if it does.
    std::deque<bool> idle;  ///< Its `idle` messages that are yet to be counted, and whether each was quiet.
  };

  /// Runs one task, or else takes one message, or else waits for the first deadline.
  void step();
  /// Lets other work run until `wait` is over.
  void give_way(const Wait& wait);
  void handle(Message message);
  Payload unpack(Message& message);
  void send(int receiver, Message message, Payload payload);

  void complete(Message& reply);
  void finish_call(uint64_t id, Value value, std::exception_ptr error);
  void fail_call(uint64_t id, CallError::Cause cause, std::string_view detail);
  void lose(int rank, const std::string& reason);

  void accept(Message& call);
  void serve(const Request& request, Payload& arguments);
  const Definition& find_function(Payload& arguments) const;
  void answer(const Request& request, const Definition* function, const FutureState& outcome);

  const AgentSetup setup_;
  const std::thread::id thread_ = std::this_thread::get_id();
  Worker worker_{*this};
  std::unordered_map<std::string, int> ranks_;
  std::unordered_map<std::string, const Definition*> functions_;
  std::vector<PeerState> peers_;
  References references_;
  std::unordered_map<uint64_t, std::weak_ptr<Pass>> passes_;

  std::unordered_map<uint64_t, PendingCall> calls_;
  std::set<std::pair<Deadline, uint64_t>> deadlines_;
  Scheduler scheduler_{setup_.own_mesh.device().recorder()};
  uint64_t ids_ = 0;
  bool has_sent_ = true;  ///< Since this worker's last `idle` message.
};

}  // namespace weft::rpc::detail
