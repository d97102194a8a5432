#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "weft/dtensor/dtensor.h"
#include "weft/rpc/future.h"

namespace weft::rpc::detail {

struct Reference;

/// Host memory that travels in a message.
struct Blob {
  /// Uninitialised, and aligned as a tensor is. Any thread may free it.
  static Blob allocate(size_t size);
  /// Replaces the memory with a copy that nothing else holds.
  void make_private();

  std::shared_ptr<std::byte> data;
  size_t size = 0;
  /// The buffer of the tensor whose memory this is, if any. While that lives, its holders may write to the memory.
  std::weak_ptr<const void> lender;
};

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Args>
inline constexpr bool kIsA<Template<Args...>, Template> = true;

/// For a type that has no `fields` of its own, overload this in its namespace.
template <class T>
auto fields_of(T& value) -> decltype(value.fields()) {
  return value.fields();
}

template <class T>
concept HasFields = requires(T& value) { fields_of(value); };

/// Travels as its bytes.
template <class T>
concept Plain =
    !HasFields<T> && !std::is_same_v<T, bool> &&
    (std::is_arithmetic_v<T> || std::is_enum_v<T> || (std::is_aggregate_v<T> && std::is_trivially_copyable_v<T>));

template <class T>
concept PlainVector = kIsA<T, std::vector> && Plain<typename T::value_type>;

/// Has a `put` and a `get` of its own in Payload.
template <class T>
concept Primitive = std::is_same_v<T, bool> || std::is_same_v<T, std::string> || std::is_same_v<T, Tensor> ||
                    std::is_same_v<T, DTensor> || std::is_same_v<T, std::shared_ptr<Reference>>;

template <class T>
concept TupleLike = kIsA<T, std::tuple> || kIsA<T, std::pair>;

template <class T>
constexpr bool is_sendable() {
  if constexpr (HasFields<T>) {
    return is_sendable<decltype(fields_of(std::declval<T&>()))>();
  } else if constexpr (TupleLike<T>) {
    return []<size_t... I>(std::index_sequence<I...>) {
      return (is_sendable<std::decay_t<std::tuple_element_t<I, T>>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (kIsA<T, std::vector> || kIsA<T, std::optional> || kIsA<T, std::map>) {
    return is_sendable<typename T::value_type>();
  } else {
    return std::is_void_v<T> || Plain<T> || Primitive<T>;
  }
}

/// The arguments or the result of a call. Values are read in the order in which they were written, and a read that
/// doesn't fit what is there throws.
class Payload {
 public:
  explicit Payload(Agent& agent) : agent_(agent) {}

  template <class T>
  void write(const T& value) {
    if constexpr (Primitive<T>) {
      put(value);
    } else if constexpr (HasFields<T>) {
      write(fields_of(const_cast<T&>(value)));
    } else if constexpr (Plain<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (TupleLike<T>) {
      std::apply([&](const auto&... members) { (write(members), ...); }, value);
    } else if constexpr (kIsA<T, std::optional>) {
      write(value.has_value());
      if (value) write(*value);
    } else if constexpr (PlainVector<T>) {
      write<uint64_t>(value.size());
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
    } else {
      write<uint64_t>(value.size());
      for (const auto& element : value) write<typename T::value_type>(element);
    }
  }

  template <class T>
  T read() {
    T value{};
    read_into(value);
    return value;
  }

  std::string bytes;
  std::vector<Blob> blobs;  ///< The elements of the tensors.
  std::vector<std::shared_ptr<Reference>> references;

 private:
  template <class T>
  void read_into(T& value) {
    if constexpr (Primitive<T>) {
      get(value);
    } else if constexpr (HasFields<T>) {
      auto fields = fields_of(value);
      read_into(fields);
    } else if constexpr (Plain<T>) {
      read_bytes(&value, sizeof value);
    } else if constexpr (TupleLike<T>) {
      std::apply([&](auto&... members) { (read_into(members), ...); }, value);
    } else if constexpr (kIsA<T, std::optional>) {
      value.reset();
      if (read<bool>()) value = read<typename T::value_type>();
    } else if constexpr (PlainVector<T>) {
      value.resize(read_count(sizeof(typename T::value_type)));
      read_bytes(value.data(), value.size() * sizeof(typename T::value_type));
    } else {
      value.clear();
      for (size_t left = read_count(); left > 0; --left) {
        if constexpr (kIsA<T, std::map>) {
          value.insert(read<std::pair<typename T::key_type, typename T::mapped_type>>());
        } else {
          value.push_back(read<typename T::value_type>());
        }
      }
    }
  }

  void put(bool value);
  void put(const std::string& text);
  void put(const Tensor& tensor);
  void put(const DTensor& tensor);
  void put(const std::shared_ptr<Reference>& reference);
  void get(bool& value);
  void get(std::string& text);
  void get(Tensor& tensor);
  void get(DTensor& tensor);
  void get(std::shared_ptr<Reference>& reference);

  void read_bytes(void* destination, size_t size);
  /// A number of elements, each of which takes at least `least_size` of the bytes that are left.
  size_t read_count(size_t least_size = 1);

  Agent& agent_;
  size_t bytes_read_ = 0, blobs_read_ = 0, references_read_ = 0;
};

using Encoder = void (*)(Payload&, const void* value);
using Decoder = Value (*)(Payload&);

/// Null if a T can't be sent.
template <class T>
constexpr Encoder encoder_of() {
  if constexpr (std::is_void_v<T>) {
    return [](Payload& /*payload*/, const void* /*value*/) {};
  } else if constexpr (is_sendable<T>()) {
    return [](Payload& payload, const void* value) { payload.write(*static_cast<const T*>(value)); };
  } else {
    return nullptr;
  }
}

template <class T>
Value decode([[maybe_unused]] Payload& payload) {
  static_assert(is_sendable<T>(), "A value of this type can't be sent. Keep it where it is made, with Worker::remote.");
  if constexpr (std::is_void_v<T>) {
    return nullptr;
  } else {
    return std::make_shared<T>(payload.read<T>());
  }
}

}  // namespace weft::rpc::detail
