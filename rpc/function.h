#pragma once

#include <typeinfo>

#include "weft/rpc/payload.h"

namespace weft::rpc {

template <class T>
class RRef;

namespace detail {

/// What a remote reference refers to, on its owner.
struct Object {
  Value value;
  const std::type_info* type = nullptr;
  Encoder encode = nullptr;
};

template <class T>
Object object_of(std::shared_ptr<T> pointer) {
  return {std::move(pointer), &typeid(T), encoder_of<T>()};
}

/// The type of the object that `remote` keeps for a function that returns an R.
template <class R>
struct Kept {
  using Type = R;
  static Object from(const Value& result) { return object_of(std::static_pointer_cast<R>(result)); }
};
template <class T>
struct Kept<std::shared_ptr<T>> {
  using Type = T;
  static Object from(const Value& result) { return object_of(*static_cast<std::shared_ptr<T>*>(result.get())); }
};

struct Definition {
  std::string name;
  const std::type_info* signature;
  /// Reads the arguments, and runs the function.
  std::function<FutureState::Pointer(Worker&, Payload&)> invoke;
  Encoder encode_result;
  Object (*keep_result)(const Value&);
};

/// A function's signature as its callers see it.
template <class Callable>
struct SignatureOf : SignatureOf<decltype(std::function(std::declval<Callable>()))> {};
template <class R, class... Args>
struct SignatureOf<std::function<R(Args...)>> {
  using Type = Eventual<R>(std::decay_t<Args>...);
};
template <class R, class... Args>
struct SignatureOf<std::function<R(Worker&, Args...)>> : SignatureOf<std::function<R(Args...)>> {};
template <class R, class T, class... Args, bool kNoexcept>
struct SignatureOf<R (T::*)(Args...) noexcept(kNoexcept)> : SignatureOf<std::function<R(RRef<T>, Args...)>> {};
template <class R, class T, class... Args, bool kNoexcept>
struct SignatureOf<R (T::*)(Args...) const noexcept(kNoexcept)> : SignatureOf<R (T::*)(Args...)> {};

template <class Method, class T, class... Args>
auto call_method(Method method, const RRef<T>& self, Args&&... args) {
  return (self.local_value().*method)(std::forward<Args>(args)...);
}

}  // namespace detail

/// A Function of any signature, for the list that `launch` takes.
class AnyFunction {
 public:
  explicit AnyFunction(detail::Definition definition);

  const std::string& name() const { return definition_->name; }
  const detail::Definition& definition() const { return *definition_; }

 private:
  std::shared_ptr<const detail::Definition> definition_;
};

template <class Signature>
class Function;

/// A function that workers can call on each other, under a name. The signature follows from the implementation:
///
///     const rpc::Function add("add", [](int a, int b) { return a + b; });       // int(int, int)
///     const rpc::Function name("name", [](Worker& w) { return w.name(); });     // std::string()
///     const rpc::Function later("later", [](...) -> Future<int> { ... });       // int(...)
///     const rpc::Function push("push", &Queue::push);                           // void(RRef<Queue>, ...)
template <class R, class... Args>
class Function<R(Args...)> : public AnyFunction {
  static_assert((detail::is_sendable<Args>() && ...), "An argument of this type can't be sent; see docs/rpc.md.");

 public:
  template <class Callable>
  Function(std::string name, Callable callable)
      : AnyFunction({std::move(name), &typeid(R(Args...)),
                     [callable](Worker& worker, detail::Payload& in) { return invoke(callable, worker, in); },
                     detail::encoder_of<R>(), &detail::Kept<R>::from}) {
    static_assert(std::is_same_v<typename detail::SignatureOf<Callable>::Type, R(Args...)>);
  }

 private:
  template <class Callable>
  static detail::FutureState::Pointer invoke(const Callable& callable, Worker& worker, detail::Payload& in) {
    const auto call = [&](Args&&... args) {
      if constexpr (std::is_member_function_pointer_v<Callable>) {
        return detail::call_method(callable, std::move(args)...);
      } else if constexpr (std::is_invocable_v<const Callable&, Worker&, Args...>) {
        return callable(worker, std::move(args)...);
      } else {
        return callable(std::move(args)...);
      }
    };
    return detail::as_future([&] { return std::apply(call, in.read<std::tuple<Args...>>()); });
  }
};

template <class Callable>
Function(std::string, Callable) -> Function<typename detail::SignatureOf<Callable>::Type>;

}  // namespace weft::rpc
