#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "weft/runtime/error.h"

namespace weft::testing {

/// EXPECT_TRUE(fails_with({"dp", "4"}, [&] { ... })): `body` throws an Error whose message has all the `phrases`.
inline ::testing::AssertionResult fails_with(std::initializer_list<std::string_view> phrases,
                                             const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    for (const std::string_view phrase : phrases) {
      if (std::string_view(error.what()).find(phrase) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << phrase << "\" is not in: " << error.what();
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace weft::testing
