#include "weft/dtensor/call_site.h"

#include <algorithm>
#include <array>
#include <exception>
#include <string_view>

namespace weft::detail {
namespace {

/// The built-in models are not: their lines are as much help as a user's.
bool is_inside_the_library(std::source_location source) {
  constexpr std::array kFolders{"/dtensor", "/dtensor/ops", "/nn", "/tp", "/fsdp", "/train"};
  const std::string_view file = source.file_name(), folder = file.substr(0, file.rfind('/'));
  return std::ranges::any_of(kFolders,
                             [&](std::string_view own) { return folder.ends_with(own) || folder == own.substr(1); }) &&
         std::string_view(source.function_name()).find("weft::") != std::string_view::npos;
}

}  // namespace

CallSite::CallSite(const DTensor& argument, std::source_location source) {
  if (!argument || is_inside_the_library(source)) return;
  recorder_ = &argument.mesh().device().recorder();
  outer_ = recorder_->context().source;
  exceptions_ = std::uncaught_exceptions();
  recorder_->set_source(source);
}

CallSite::~CallSite() {
  // The line stays for whoever catches an error.
  if (recorder_ && std::uncaught_exceptions() == exceptions_) recorder_->set_source(outer_);
}

}  // namespace weft::detail
