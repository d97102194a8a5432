#pragma once

#include "weft/rpc/function.h"

namespace weft::rpc {

/// The worker to call, and if you like how long to wait for it: `"server"`, or `{"server", 10s}`.
struct Destination {
  Destination(const char* worker) : worker(worker) {}
  Destination(std::string worker, std::optional<Seconds> timeout = {}) : worker(std::move(worker)), timeout(timeout) {}

  std::string worker;
  std::optional<Seconds> timeout;  ///< By default, Options::timeout.
};

/// What a worker is keeping alive.
struct Usage {
  size_t owned_objects = 0;    ///< Its own objects to which there are references, here or elsewhere.
  size_t held_references = 0;  ///< References to other workers' objects.
  size_t pending_calls = 0;    ///< Its calls that have no reply yet.

  bool operator==(const Usage&) const = default;
};

/// One rank of `rpc::launch`. It has one thread, which runs your code, and serves other workers' calls whenever your
/// code waits for a reply. Only that thread may use the worker, its futures and its references.
class Worker {
 public:
  explicit Worker(detail::Agent& agent) : agent_(agent) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// For "trainer3", the role is "trainer" and the index is 3.
  const std::string& name() const;
  const std::string& role() const;
  int index() const;
  /// The names of all the workers that have `role`, by index.
  std::vector<std::string> workers(std::string_view role) const;

  /// The mesh of this worker's role, if that has one. Otherwise it is `own_mesh`.
  const DeviceMesh& mesh() const;
  /// A mesh of this rank alone, on which the DTensors of calls live.
  const DeviceMesh& own_mesh() const;

  /// Runs `function` on another worker, or on this one, and returns its result. Throws a CallError if that fails.
  template <class R, class... Args>
  R rpc_sync(const Destination& to, const Function<R(Args...)>& function, const std::type_identity_t<Args>&... args) {
    return Future<R>(call_and_wait(to, function, pack(function, args...), detail::decode<R>)).wait();
  }

  /// The same without waiting. The arguments may be changed as soon as it returns.
  template <class R, class... Args>
  Future<R> rpc_async(const Destination& to, const Function<R(Args...)>& function,
                      const std::type_identity_t<Args>&... args) {
    return Future<R>(call(to, function, pack(function, args...), detail::decode<R>));
  }

  /// Leaves the result on the worker that makes it, and returns a reference to it at once. If the function returns a
  /// std::shared_ptr<T>, that is an RRef<T>.
  template <class R, class... Args>
  RRef<typename detail::Kept<R>::Type> remote(const Destination& to, const Function<R(Args...)>& function,
                                              const std::type_identity_t<Args>&... args) {
    return RRef<typename detail::Kept<R>::Type>(create(to, function, pack(function, args...)));
  }

  /// Constructs an object that this worker owns.
  template <class T, class... Args>
  RRef<T> make_rref(Args&&... args) {
    return RRef<T>(own(detail::object_of(std::make_shared<T>(std::forward<Args>(args)...))));
  }

  /// Serves the calls that have arrived, for code that would otherwise go a long time without waiting.
  void poll();
  Usage usage() const;

  detail::Agent& agent() const { return agent_; }

 private:
  using Pending = detail::FutureState::Pointer;

  template <class... Args>
  detail::Payload pack(const AnyFunction& function, const Args&... args) {
    detail::Payload payload = begin_call(function);
    (payload.write(args), ...);
    return payload;
  }

  detail::Payload begin_call(const AnyFunction& function);
  Pending call(const Destination& to, const AnyFunction& function, detail::Payload arguments, detail::Decoder decode);
  Pending call_and_wait(const Destination& to, const AnyFunction& function, detail::Payload arguments,
                        detail::Decoder decode);
  std::shared_ptr<detail::Reference> create(const Destination& to, const AnyFunction& function,
                                            detail::Payload arguments);
  std::shared_ptr<detail::Reference> own(detail::Object object);

  friend class AnyRRef;
  detail::Agent& agent_;
};

/// The part of an RRef that doesn't depend on its type.
class AnyRRef {
 public:
  AnyRRef() = default;
  explicit AnyRRef(std::shared_ptr<detail::Reference> reference) : reference_(std::move(reference)) {}

  explicit operator bool() const { return reference_ != nullptr; }
  /// Whether both refer to the same object, or both are null.
  bool operator==(const AnyRRef& other) const;
  /// The name of the worker that has the object.
  const std::string& owner() const;
  bool is_owner() const;
  /// The worker that holds this reference.
  Worker& worker() const;

  /// On the worker that called `remote`, waits for that call and throws its error. Elsewhere it does nothing.
  void wait() const;

  auto fields() { return std::tie(reference_); }

 protected:
  void* local_object(const std::type_info& type) const;
  detail::FutureState::Pointer fetch(std::optional<Seconds> timeout, detail::Decoder decode) const;

 private:
  std::shared_ptr<detail::Reference> reference_;
};

/// A reference to an object on one worker, its owner. It can be copied, and sent to any worker in a call. The object is
/// destroyed, on its owner's thread, once the last reference has gone or the workers that held it have died.
template <class T>
class RRef : public AnyRRef {
 public:
  using AnyRRef::AnyRRef;

  /// The object itself, which only its owner may ask for.
  T& local_value() const { return *static_cast<T*>(local_object(typeid(T))); }
  /// A copy of the object. Gradients flow back through it.
  T to_here(std::optional<Seconds> timeout = {}) const { return Future<T>(fetch(timeout, detail::decode<T>)).wait(); }

  // Each calls `function` on the owner, with this reference as its first argument.

  template <class R, class... Args>
  R rpc_sync(const Function<R(RRef, Args...)>& function, const std::type_identity_t<Args>&... args) const {
    return worker().rpc_sync(owner(), function, *this, args...);
  }
  template <class R, class... Args>
  Future<R> rpc_async(const Function<R(RRef, Args...)>& function, const std::type_identity_t<Args>&... args) const {
    return worker().rpc_async(owner(), function, *this, args...);
  }
  template <class R, class... Args>
  auto remote(const Function<R(RRef, Args...)>& function, const std::type_identity_t<Args>&... args) const {
    return worker().remote(owner(), function, *this, args...);
  }
};

namespace detail {

/// The function behind `to_here`.
const AnyFunction& fetch_function();

/// The type's name, as it is written in C++.
std::string demangle(const char* name);

}  // namespace detail

}  // namespace weft::rpc
