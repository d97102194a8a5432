#include "weft/rpc/references.h"

#include "weft/rpc/agent.h"

namespace weft::rpc::detail {
namespace {

std::exception_ptr error_for_missing_object() {
  return std::make_exception_ptr(Error("the object doesn't exist, since a worker that passed on its RRef was lost."));
}

}  // namespace

Reference::~Reference() {
  if (const auto alive = agent.lock()) alive->references().drop(*this);
}

References::~References() {
  // A call that waits for an object holds a reference to it, and would never be freed.
  for (const auto& [id, weak] : owned_) {
    if (const auto reference = weak.lock()) std::exchange(reference->object->callbacks, {});
  }
}

std::shared_ptr<Reference> References::new_reference(int owner, uint64_t id, uint64_t token) {
  auto reference = std::make_shared<Reference>();
  reference->agent = agent_.weak_from_this();
  reference->owner = owner;
  reference->id = id;
  reference->token = token;
  if (owner == agent_.rank()) {
    reference->object = FutureState::pending(agent_.worker());
    owned_[id] = reference;
  } else {
    ++held_;
  }
  return reference;
}

void References::drop(const Reference& reference) {
  if (reference.object) {
    owned_.erase(reference.id);
    return;
  }
  --held_;
  agent_.send(reference.owner,
              {.kind = Message::Kind::release, .references = {{reference.owner, reference.id, reference.token}}});
}

std::shared_ptr<Reference> References::find_owned(uint64_t id) {
  if (const auto found = owned_.find(id); found != owned_.end()) return found->second.lock();
  // A third worker's use of an object may arrive before the call that makes it.
  const int creator = agent_.issuer_of(id);
  auto reference = new_reference(agent_.rank(), id, 0);
  if (id <= last_created_[creator] || creator == agent_.rank() || agent_.is_lost(creator)) {
    reference->object->finish(nullptr, error_for_missing_object());
  }
  return reference;
}

ReferenceRecord References::issue_token(int owner, uint64_t id, int holder) {
  const ReferenceRecord record{owner, id, agent_.next_id()};
  if (owner == agent_.rank()) {
    retain(record, holder);
  } else {
    agent_.send(owner, {.kind = Message::Kind::retain, .id = static_cast<uint64_t>(holder), .references = {record}});
  }
  return record;
}

std::shared_ptr<Reference> References::make(int owner) {
  const uint64_t id = agent_.next_id();
  return new_reference(owner, id, owner == agent_.rank() ? 0 : issue_token(owner, id, agent_.rank()).token);
}

ReferenceRecord References::hand_over(const Reference& reference, int receiver) {
  // On its way to the owner, a reference is covered by the sender's token, whose release can't overtake it.
  if (receiver == reference.owner && receiver != agent_.rank()) return {reference.owner, reference.id};
  return issue_token(reference.owner, reference.id, receiver);
}

std::shared_ptr<Reference> References::receive(const ReferenceRecord& record) {
  const int owner = agent_.checked_rank(record.owner);
  if (owner != agent_.rank()) return new_reference(owner, record.id, record.token);
  auto reference = find_owned(record.id);
  if (record.token != 0) release(record);
  return reference;
}

void References::retain(const ReferenceRecord& record, int holder) { toggle(record, holder); }
void References::release(const ReferenceRecord& record) { toggle(record, std::nullopt); }

void References::toggle(const ReferenceRecord& record, std::optional<int> holder) {
  // The entry leaves the table before the object's destructor runs, since that may send references too.
  if (const auto entry = tokens_.extract(record.token)) return;
  if (agent_.is_lost(holder.value_or(agent_.issuer_of(record.token)))) return;  // The other message will never come.
  tokens_.emplace(record.token, Token{find_owned(record.id), holder});
}

void References::note_creation(uint64_t id) { last_created_[agent_.issuer_of(id)] = id; }

void References::forget_worker(int rank) {
  std::vector<std::shared_ptr<Reference>> released, never_made;
  std::erase_if(tokens_, [&](const auto& entry) {
    const bool gone = entry.second.holder.value_or(agent_.issuer_of(entry.first)) == rank;
    if (gone) released.push_back(entry.second.reference);
    return gone;
  });
  for (const auto& [id, weak] : owned_) {
    if (agent_.issuer_of(id) == rank && id > last_created_[rank]) never_made.push_back(weak.lock());
  }
  for (const auto& reference : never_made) {
    if (!reference->object->done) reference->object->finish(nullptr, error_for_missing_object());
  }
}

}  // namespace weft::rpc::detail
