#include "weft/train/shared_error.h"

#include "weft/mesh/host_exchange.h"

namespace weft {

using namespace detail;

void detail::share_errors(const DeviceMesh& mesh, const std::string& label, const std::function<void()>& work) {
  std::string own;
  try {
    work();
  } catch (const std::exception& error) {
    own = error.what();
  }
  for (const std::string& message : all_gather_text(mesh, own, label)) {
    if (!message.empty()) throw SharedError(message);
  }
}

}  // namespace weft
