#pragma once

namespace weft::detail {

/// Throws if the NCCL library is too old, and otherwise sets those of its environment variables that weft relies on,
/// unless the user has. NCCL reads each variable once, so call this before anything else of NCCL's.
void set_up_nccl();

/// Whether NCCL starts the kernels of all communicators in the order in which they were issued. If not, two that run
/// side by side can deadlock.
bool nccl_orders_launches();

}  // namespace weft::detail
