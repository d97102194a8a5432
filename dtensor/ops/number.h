#pragma once

#include <type_traits>

#include "weft/dtensor/call_site.h"

namespace weft {

/// A number from the host. As in PyTorch, an integer leaves an i32 tensor as i32, and a float makes it f32.
struct Number {
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value(static_cast<double>(value)), is_integer(std::is_integral_v<T>) {}

  /// i32 or f32.
  DType dtype() const { return is_integer ? DType::i32 : DType::f32; }

  double value;
  bool is_integer;
};

/// An argument of an elementwise op, which takes either on either side. At least one of an op's must be a tensor.
struct TensorOrNumber {
  TensorOrNumber(DTensor tensor, std::source_location source = std::source_location::current())
      : tensor(std::move(tensor)), site(this->tensor, source) {}
  TensorOrNumber(Number number) : number(number) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  TensorOrNumber(T value) : number(value) {}

  DType dtype() const { return number ? number->dtype() : tensor.dtype(); }

  DTensor tensor;
  std::optional<Number> number;
  detail::CallSite site;
};

}  // namespace weft
