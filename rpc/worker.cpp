#include "weft/rpc/worker.h"

#include <cxxabi.h>

#include "weft/rpc/agent.h"

namespace weft::rpc {

using namespace detail;

namespace {

Reference& checked_reference(const std::shared_ptr<Reference>& reference) {
  check(reference != nullptr, "this RRef is null: it was default-constructed and never assigned.");
  return *reference;
}

/// Waits until it has been made, and throws the error of the function that was to make it.
const Object& owned_object(const Reference& reference) {
  const Agent& agent = Agent::of(reference.agent);
  if (!reference.object) {
    fail(R"(local_value: the object is on "{}", not here on "{}"; use to_here, or call a function on its owner.)",
         agent.name_of(reference.owner), agent.name_of(agent.rank()));
  }
  if (reference.creation && !reference.object->done) reference.creation->wait();  // That call has its own deadline.
  return *static_cast<const Object*>(reference.object->wait().get());
}

}  // namespace

std::string detail::demangle(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

const AnyFunction& detail::fetch_function() {
  const auto find = [](Worker& /*worker*/, Payload& in) {
    return FutureState::finished(
        std::make_shared<Object>(owned_object(checked_reference(in.read<std::shared_ptr<Reference>>()))));
  };
  const Encoder encode = [](Payload& out, const void* found) {
    const auto& object = *static_cast<const Object*>(found);
    check(object.encode != nullptr, "the object's type can't be sent.");
    object.encode(out, object.value.get());
  };
  static const AnyFunction function({"rpc::to_here", &typeid(void), find, encode, Kept<Object>::from});
  return function;
}

AnyFunction::AnyFunction(Definition definition) : definition_(std::make_shared<Definition>(std::move(definition))) {}

const std::string& Worker::name() const { return agent_.name_of(agent_.rank()); }
const std::string& Worker::role() const { return agent_.setup().workers[agent_.rank()].role; }
int Worker::index() const { return agent_.setup().workers[agent_.rank()].index; }
const DeviceMesh& Worker::mesh() const { return agent_.setup().mesh; }
const DeviceMesh& Worker::own_mesh() const { return agent_.setup().own_mesh; }
void Worker::poll() { agent_.poll(); }
Usage Worker::usage() const { return agent_.usage(); }

std::vector<std::string> Worker::workers(std::string_view role) const {
  std::vector<std::string> names;
  for (const WorkerInfo& info : agent_.setup().workers) {
    if (info.role == role) names.push_back(info.name);
  }
  if (names.empty()) fail("no worker has the role \"{}\". The workers are: {}.", role, agent_.list_workers());
  return names;
}

Payload Worker::begin_call(const AnyFunction& function) {
  agent_.check_usable();
  Payload payload(agent_);
  payload.write(function.name());
  payload.write<std::string>(function.definition().signature->name());
  return payload;
}

Worker::Pending Worker::call(const Destination& to, const AnyFunction& function, Payload arguments, Decoder decode) {
  Pending reply = agent_.call(Message::Kind::call, to, function, std::move(arguments), decode);
  agent_.transport().copy_lent_memory();
  return reply;
}

Worker::Pending Worker::call_and_wait(const Destination& to, const AnyFunction& function, Payload arguments,
                                      Decoder decode) {
  Pending reply = agent_.call(Message::Kind::call, to, function, std::move(arguments), decode);
  agent_.wait_for(*reply);
  return reply;
}

std::shared_ptr<Reference> Worker::create(const Destination& to, const AnyFunction& function, Payload arguments) {
  auto reference = arguments.references.emplace_back(agent_.references().make(agent_.rank_of(to.worker)));
  reference->creation = agent_.call(Message::Kind::create, to, function, std::move(arguments), decode<void>);
  agent_.transport().copy_lent_memory();
  return reference;
}

std::shared_ptr<Reference> Worker::own(Object object) {
  auto reference = agent_.references().make(agent_.rank());
  reference->object->finish(std::make_shared<Object>(std::move(object)));
  return reference;
}

Worker& AnyRRef::worker() const { return Agent::of(checked_reference(reference_).agent).worker(); }
bool AnyRRef::operator==(const AnyRRef& other) const {
  if (!reference_ || !other.reference_) return reference_ == other.reference_;
  return reference_->owner == other.reference_->owner && reference_->id == other.reference_->id;
}

bool AnyRRef::is_owner() const { return checked_reference(reference_).object != nullptr; }

const std::string& AnyRRef::owner() const {
  const Agent& agent = worker().agent();
  return agent.name_of(reference_->owner);
}

void AnyRRef::wait() const {
  if (checked_reference(reference_).creation) reference_->creation->wait();
}

void* AnyRRef::local_object(const std::type_info& type) const {
  const Object& object = owned_object(checked_reference(reference_));
  if (*object.type != type) {
    fail("local_value: the object is a {}, not a {}.", demangle(object.type->name()), demangle(type.name()));
  }
  return object.value.get();
}

FutureState::Pointer AnyRRef::fetch(std::optional<Seconds> timeout, Decoder decode) const {
  Worker& holder = worker();
  const FutureState::Pointer copy =
      holder.call({owner(), timeout}, fetch_function(), holder.pack(fetch_function(), reference_), decode);
  return FutureState::all_of({reference_->creation ? reference_->creation : copy, copy})
      ->then([copy](const Value& /*nothing*/) { return FutureState::Pointer(copy); });
}

}  // namespace weft::rpc
