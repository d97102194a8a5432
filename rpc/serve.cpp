// The callee's side of a call.

#include "weft/rpc/agent.h"

namespace weft::rpc::detail {
namespace {

/// Ends a recursion that would otherwise take stacks until the system refuses one.
constexpr size_t kMaxNestedTasks = 256;

}  // namespace

void Agent::accept(Message& call) {
  const auto arguments = std::make_shared<Payload>(unpack(call));
  Request request{call.sender, call.id};
  if (call.kind == Message::Kind::create) {
    check(!arguments->references.empty() && arguments->references.back()->object,
          "a message from \"{}\" names no object to make.", name_of(call.sender));
    request.result = std::move(arguments->references.back());
    arguments->references.pop_back();
    references_.note_creation(request.result->id);
  }

  // A call waits until this worker has made the objects that it names, and holds no thread meanwhile.
  std::vector<FutureState::Pointer> objects;
  for (const auto& reference : arguments->references) {
    if (reference->object && !reference->object->done) objects.push_back(reference->object);
  }
  FutureState::all_of(objects)->on_done([this, request, arguments, level = call.level](const FutureState& /*all*/) {
    scheduler_.add(level, [this, request, arguments] { serve(request, *arguments); });
  });
}

const Definition& Agent::find_function(Payload& arguments) const {
  const auto [name, signature] = arguments.read<std::pair<std::string, std::string>>();
  const auto found = functions_.find(name);
  check(found != functions_.end(), "it has no function of that name; add it to the list that rpc::launch takes.");
  const char* const own = found->second->signature->name();
  if (signature != own) {
    fail("its function of that name has the signature {}, which is not the caller's.", demangle(own));
  }
  return *found->second;
}

void Agent::serve(const Request& request, Payload& arguments) {
  const Definition* function = nullptr;
  FutureState::Pointer outcome;
  try {
    check(scheduler_.depth() <= kMaxNestedTasks,
          "{} calls are waiting inside each other there. Return the future of a nested call, and don't wait for it.",
          kMaxNestedTasks);
    function = &find_function(arguments);
    outcome = function->invoke(worker_, arguments);
  } catch (...) {
    outcome = FutureState::finished(nullptr, std::current_exception());
  }
  // With the future gone, nothing else holds a fresh result, so its tensors are sent without a copy.
  if (outcome->done) return answer(request, function, *std::exchange(outcome, nullptr));
  outcome->on_done([agent = weak_from_this(), request, function](const FutureState& deferred) {
    if (const auto alive = agent.lock()) {
      alive->answer(request, function, deferred);
      alive->transport().copy_lent_memory();
    }
  });
}

void Agent::answer(const Request& request, const Definition* function, const FutureState& outcome) {
  try {
    if (outcome.error) std::rethrow_exception(outcome.error);
    Payload result(*this);
    if (request.result) {
      const auto object = std::make_shared<Object>(function->keep_result(outcome.value));
      check(object->value != nullptr, "it returned nothing, so there is no object to refer to.");
      request.result->object->finish(object);
    } else {
      check(function->encode_result != nullptr, "its result can't be sent; call it with Worker::remote.");
      function->encode_result(result, outcome.value.get());
    }
    send(request.caller, {.kind = Message::Kind::reply, .id = request.id}, std::move(result));
  } catch (...) {
    std::string message = weft::detail::message_of(std::current_exception());
    message.resize(std::min(message.size(), setup_.max_message_bytes));
    if (request.result && !request.result->object->done) {
      const std::string cause = fmt::format("the call that was to make the RRef's object failed: {}", message);
      request.result->object->finish(nullptr, std::make_exception_ptr(Error(cause)));
    }
    send(request.caller, {.kind = Message::Kind::failure, .id = request.id, .bytes = std::move(message)});
  }
}

}  // namespace weft::rpc::detail
