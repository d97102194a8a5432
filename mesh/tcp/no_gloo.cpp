#include "weft/mesh/tcp/transport.h"
#include "weft/runtime/error.h"

namespace weft::process {

std::shared_ptr<Transport> connect_gloo(const std::shared_ptr<Job>& /*job*/, int /*rank*/,
                                        const std::string& /*address*/, const Exchange& /*exchange*/,
                                        Deadline /*deadline*/) {
  fail(
      "CPU ranks in separate processes need Gloo, which this build lacks. Install libgloo-dev and configure with "
      "-DWEFT_GLOO=ON, or run without a launcher.");
}

}  // namespace weft::process
