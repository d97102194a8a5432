#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace weft {

/// Every failure that weft reports. The message names the thing, the values and the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {
[[noreturn]] void throw_error(fmt::string_view message, fmt::format_args args);
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> message, const Args&... args) {
#if FMT_VERSION >= 100000
  detail::throw_error(message.get(), fmt::make_format_args(args...));
#else
  detail::throw_error(message, fmt::make_format_args(args...));
#endif
}

/// Throws unless `condition` holds. The arguments are evaluated either way, so hot paths use `if` and `fail`.
template <class... Args>
void check(bool condition, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!condition) fail<Args...>(message, args...);
}

}  // namespace weft
