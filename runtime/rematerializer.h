#pragma once

#include <functional>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "weft/runtime/recorder.h"

namespace weft::detail {

/// Remembers the instructions that filled some buffers, so that the buffers can give up their memory. When an evicted
/// buffer is next used, the instructions are emitted again first. FSDP's reshard, the second gather of a
/// sequence-parallel input and activation recompute all work this way.
/// What the instructions read must not change after the capture. An instruction that can't safely run twice, such as a
/// receive, is not replayed: its outputs are kept.
class Rematerializer : public std::enable_shared_from_this<Rematerializer> {
 public:
  enum class Mode {
    all,
    cheap,   ///< Buffers that a matrix product or a collective writes are left out, and so are never evicted.
    silent,  ///< The instructions are not emitted now, because the caller fills the buffers in another way.
  };

  /// Calls `body`, and captures the buffers that it creates and the instructions that fill them.
  static std::shared_ptr<Rematerializer> capture(Recorder& recorder, const std::function<void()>& body,
                                                 Mode mode = Mode::all);

  /// Frees the buffers that the body created, except those behind `keep`.
  void evict(std::span<const Tensor> keep = {});

  /// The buffers that the instructions read and don't fill. It keeps them alive.
  std::unordered_set<const Buffer*> inputs() const;
  /// Whether something that the instructions read has been written since, as weights are by an update.
  bool inputs_have_changed() const { return writes_to_inputs() != captured_writes_; }

 private:
  friend void restore(Buffer& buffer);

  /// A buffer that the body created.
  struct Product {
    std::weak_ptr<Buffer> buffer;  ///< Weak, because an evicted buffer owns its Rematerializer.
    size_t bytes = 0;
    size_t steps_to_fill = 0;      ///< It is complete once this many steps have been replayed.
    std::shared_ptr<Buffer> copy;  ///< What the replay writes. The buffer takes over its memory when it is complete.
  };
  struct Step {
    Emitted emitted;            ///< With null in place of the products' buffers.
    std::vector<int> products;  ///< For each use, an index into products_, or -1.
  };

  uint64_t writes_to_inputs() const;
  void refill(Buffer& wanted);
  const std::shared_ptr<Buffer>& copy_of(Product& product, Device& device);

  std::vector<Product> products_;
  std::vector<Step> steps_;
  uint64_t captured_writes_ = 0;
  size_t replayed_ = 0;  ///< How many steps have been emitted again since the eviction.
};

/// Refills `buffer` if it is evicted. The captured instructions are replayed in order until it is complete, and a later
/// call goes on from there. So what is emitted never depends on which tensors a rank still holds.
void restore(Buffer& buffer);

}  // namespace weft::detail
