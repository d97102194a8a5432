#pragma once

// cuBLASLt, cuDNN and NCCL take hundreds of MiB to load, and a machine without a GPU may not have them. So programs
// don't link them. The files beside this one define the functions that weft calls, and each passes its call on to the
// real library, which the first call loads. A function that they leave out is an error at link time.

#include <string>
#include <tuple>

namespace weft::detail {

/// A shared library, looked for where the loader would look for one that is linked. It is never unloaded.
class LazyLibrary {
 public:
  explicit LazyLibrary(std::string file);

  /// The address of a function. Throws an Error if the library has none of that name.
  void* find(const char* name) const;

 private:
  std::string file_;
  void* handle_;
};

template <class Function>
struct SignatureOf;

template <class Return, class... Parameters>
struct SignatureOf<Return(Parameters...)> {
  using Result = Return;
  template <size_t index>
  using Parameter = std::tuple_element_t<index, std::tuple<Parameters...>>;
};

}  // namespace weft::detail

/// Defines the C function `name`, which takes `count` parameters, with the types that its library's header declares.
#define WEFT_FORWARD(library, name, count)                                                                     \
  extern "C" weft::detail::SignatureOf<decltype(name)>::Result name(WEFT_EACH_##count(WEFT_PARAMETER, name)) { \
    static const auto real = reinterpret_cast<decltype(&(name))>(library().find(#name));                       \
    return real(WEFT_EACH_##count(WEFT_ARGUMENT, name));                                                       \
  }

#define WEFT_PARAMETER(name, index) weft::detail::SignatureOf<decltype(name)>::Parameter<index> argument##index
#define WEFT_ARGUMENT(name, index) argument##index

#define WEFT_EACH_0(item, name)
#define WEFT_EACH_1(item, name) item(name, 0)
#define WEFT_EACH_2(item, name) WEFT_EACH_1(item, name), item(name, 1)
#define WEFT_EACH_3(item, name) WEFT_EACH_2(item, name), item(name, 2)
#define WEFT_EACH_4(item, name) WEFT_EACH_3(item, name), item(name, 3)
#define WEFT_EACH_5(item, name) WEFT_EACH_4(item, name), item(name, 4)
#define WEFT_EACH_6(item, name) WEFT_EACH_5(item, name), item(name, 5)
#define WEFT_EACH_7(item, name) WEFT_EACH_6(item, name), item(name, 6)
#define WEFT_EACH_8(item, name) WEFT_EACH_7(item, name), item(name, 7)
#define WEFT_EACH_9(item, name) WEFT_EACH_8(item, name), item(name, 8)
#define WEFT_EACH_10(item, name) WEFT_EACH_9(item, name), item(name, 9)
#define WEFT_EACH_11(item, name) WEFT_EACH_10(item, name), item(name, 10)
#define WEFT_EACH_12(item, name) WEFT_EACH_11(item, name), item(name, 11)
#define WEFT_EACH_13(item, name) WEFT_EACH_12(item, name), item(name, 12)
#define WEFT_EACH_14(item, name) WEFT_EACH_13(item, name), item(name, 13)
#define WEFT_EACH_15(item, name) WEFT_EACH_14(item, name), item(name, 14)
#define WEFT_EACH_16(item, name) WEFT_EACH_15(item, name), item(name, 15)
