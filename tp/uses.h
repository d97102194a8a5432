#pragma once

#include "weft/runtime/program.h"
#include "weft/runtime/shape.h"

// What edits of a program do with the operands of its instructions.

namespace weft {

inline Use rows_of(Use use, Range rows) {
  use.byte_offset += rows.begin * use.view.stride * size_of(use.view.dtype);
  use.view.rows = rows.size();
  return use;
}

inline Use with_access(Use use, Access access) {
  use.access = access;
  return use;
}

inline bool same_matrix(const Use& a, const Use& b) {
  return a.allocation == b.allocation && a.byte_offset == b.byte_offset && a.view.rows == b.view.rows &&
         a.view.cols == b.view.cols;
}

}  // namespace weft
