#include "weft/runtime/cuda/lazy/library.h"

#include <dlfcn.h>

#include "weft/runtime/error.h"

namespace weft::detail {

// Its symbols are global, as those of a linked library are.
LazyLibrary::LazyLibrary(std::string file)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_LAZY | RTLD_GLOBAL)) {
  if (handle_ == nullptr) {
    fail("a run on a GPU needs {}, which can't be loaded ({}). Put its folder on LD_LIBRARY_PATH.", file_, dlerror());
  }
}

void* LazyLibrary::find(const char* name) const {
  void* const function = dlsym(handle_, name);
  check(function != nullptr, "the {} that was loaded has no {}. Put a newer one on LD_LIBRARY_PATH.", file_, name);
  return function;
}

}  // namespace weft::detail
