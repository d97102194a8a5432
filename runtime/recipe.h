#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "weft/runtime/recorder.h"

namespace weft {

/// The instructions that filled some buffers, kept so that the buffers can give up their memory: the next
/// instruction to use one of them is preceded by the recipe again. FSDP's reshard, the second gather of a
/// sequence-parallel input and activation recompute are all this. The recipe's inputs must not change meanwhile.
class Recipe : public std::enable_shared_from_this<Recipe> {
 public:
  /// Calls `body`, which emits as usual, and notes the buffers that it creates and how it fills them.
  /// With `cheap_only`, those that a matrix product or a collective writes are left out, and so never evicted.
  static std::shared_ptr<Recipe> note(Recorder& recorder, const std::function<void()>& body, bool cheap_only = false);

  /// Frees the buffers that the body created, except those behind `keep`.
  void evict(std::span<const Tensor> keep = {});

 private:
  friend void restore(Buffer& buffer);

  /// A buffer that the body created. It owns this recipe while it is evicted, so the reference is weak.
  struct Product {
    std::weak_ptr<Buffer> buffer;
    size_t bytes = 0;
  };
  struct Step {
    Emitted emitted;            ///< With null in place of products.
    std::vector<int> products;  ///< For each use, an index into products_, or -1.
  };

  void replay(Device& device);

  std::vector<Product> products_;
  std::vector<Step> steps_;
};

/// Refills `buffer` if it is evicted, along with the rest of its recipe's buffers that are still referred to.
void restore(Buffer& buffer);

}  // namespace weft
