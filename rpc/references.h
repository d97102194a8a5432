#pragma once

#include <unordered_map>

#include "weft/rpc/function.h"
#include "weft/rpc/message.h"

// Each time a reference is sent, the copy gets a new token. The owner keeps the object while it knows of any token.
//
// Suppose that A sends its reference to C. A first tells the owner to retain C's token, and C later tells the owner to
// release it. Those two messages may arrive in either order, so whichever is first puts the token in the owner's table,
// and the other takes it out. The object is safe meanwhile: A releases its own token only later, and A's messages
// arrive in order. Nobody has to wait for an acknowledgement.

namespace weft::rpc::detail {

/// What the copies of an RRef share on one worker.
struct Reference {
  ~Reference();

  std::weak_ptr<Agent> agent;
  int owner = 0;
  uint64_t id = 0;
  uint64_t token = 0;             ///< Zero on the owner.
  FutureState::Pointer object;    ///< On the owner, the Object. Null elsewhere.
  FutureState::Pointer creation;  ///< On the worker that called `remote`, the reply to that call. Null elsewhere.
};

/// One worker's objects, and its references to those of others.
class References {
 public:
  References(Agent& agent, size_t workers) : agent_(agent), last_created_(workers) {}
  ~References();

  /// A reference to an object that `owner` has yet to make.
  std::shared_ptr<Reference> make(int owner);
  /// Call it just before sending the result to `receiver`.
  ReferenceRecord hand_over(const Reference& reference, int receiver);
  /// Call it for every record that arrives, whether or not its message is wanted.
  std::shared_ptr<Reference> receive(const ReferenceRecord& record);

  // These are for the owner.

  void retain(const ReferenceRecord& record, int holder);
  void release(const ReferenceRecord& record);
  /// Notes that the call which makes object `id` has arrived.
  void note_creation(uint64_t id);
  /// Releases all that a lost worker held.
  void forget_worker(int rank);

  size_t owned() const { return owned_.size(); }
  size_t held() const { return held_; }

 private:
  friend struct Reference;

  struct Token {
    std::shared_ptr<Reference> reference;
    std::optional<int> holder;  ///< Unknown if the release came first.
  };

  std::shared_ptr<Reference> new_reference(int owner, uint64_t id, uint64_t token);
  std::shared_ptr<Reference> find_owned(uint64_t id);
  ReferenceRecord issue_token(int owner, uint64_t id, int holder);
  void toggle(const ReferenceRecord& record, std::optional<int> holder);
  void drop(const Reference& reference);

  Agent& agent_;
  std::unordered_map<uint64_t, std::weak_ptr<Reference>> owned_;
  std::unordered_map<uint64_t, Token> tokens_;
  std::vector<uint64_t> last_created_;  ///< For each worker, the last object that it has asked this one to make.
  size_t held_ = 0;
};

}  // namespace weft::rpc::detail
