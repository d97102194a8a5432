#include "weft/runtime/recipe.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "weft/runtime/scope_exit.h"

namespace weft {

std::shared_ptr<Recipe> Recipe::note(Recorder& recorder, const std::function<void()>& body, bool cheap_only) {
  Recorder::Journal journal;
  recorder.journals_.push_back(&journal);
  const ScopeExit close([&] { recorder.journals_.pop_back(); });
  body();

  std::unordered_set<const Buffer*> costly;
  std::erase_if(journal.emitted, [&](const Emitted& emitted) {
    const Instruction& instruction = emitted.instruction;
    if (!cheap_only || !(instruction.action.flops || instruction.asynchronous())) return false;
    for (size_t i = 0; i < emitted.buffers.size(); ++i) {
      if (instruction.uses[i].access != Access::read) costly.insert(emitted.buffers[i].get());
    }
    return true;
  });
  std::erase_if(journal.allocated, [&](const auto& buffer) { return costly.contains(buffer.get()); });

  auto recipe = std::make_shared<Recipe>();
  std::unordered_map<const Buffer*, int> index;
  for (const auto& buffer : journal.allocated) {
    if (index.emplace(buffer.get(), index.size()).second) recipe->products_.push_back({buffer, buffer->bytes});
  }
  for (Emitted& emitted : journal.emitted) {
    Step& step = recipe->steps_.emplace_back(Step{std::move(emitted)});
    for (auto& buffer : step.emitted.buffers) {
      const auto product = index.find(buffer.get());
      step.products.push_back(product == index.end() ? -1 : product->second);
      if (product != index.end()) buffer = nullptr;
    }
  }
  return recipe;
}

void Recipe::evict(std::span<const Tensor> keep) {
  for (const Product& product : products_) {
    const auto buffer = product.buffer.lock();
    if (!buffer || std::ranges::find(keep, buffer, &Tensor::buffer) != keep.end()) continue;
    buffer->allocation = nullptr;
    buffer->recipe = shared_from_this();
  }
}

void Recipe::replay(Device& device) {
  // Evicted products are refilled. Any other that a needed step touches gets a stand-in for the length of the replay.
  std::vector<std::shared_ptr<Buffer>> buffers(products_.size());
  for (size_t i = 0; i < products_.size(); ++i) {
    if (auto buffer = products_[i].buffer.lock(); buffer && buffer->recipe.get() == this) buffers[i] = buffer;
  }
  std::vector<Emitted> needed;
  for (const Step& step : std::views::reverse(steps_)) {
    bool fills_a_needed_buffer = false;
    for (size_t i = 0; i < step.products.size(); ++i) {
      const bool written = step.emitted.instruction.uses[i].access != Access::read;
      fills_a_needed_buffer |= written && step.products[i] >= 0 && buffers[step.products[i]];
    }
    if (!fills_a_needed_buffer) continue;
    Emitted& emitted = needed.emplace_back(step.emitted);
    for (size_t i = 0; i < step.products.size(); ++i) {
      if (step.products[i] < 0) continue;
      auto& buffer = buffers[step.products[i]];
      if (!buffer)
        buffer = std::make_shared<Buffer>(Buffer{device.shared_from_this(), products_[step.products[i]].bytes});
      emitted.buffers[i] = buffer;
    }
  }

  // A replay is no part of any recipe being noted: that one finds these buffers evicted or not, as it comes.
  Recorder& recorder = device.recorder();
  const ScopeExit resume([&, journals = std::exchange(recorder.journals_, {})] { recorder.journals_ = journals; });
  for (const auto& buffer : buffers) {
    if (buffer) recorder.allocate(buffer);
  }
  for (Emitted& emitted : std::views::reverse(needed)) recorder.submit(std::move(emitted));
}

void restore(Buffer& buffer) {
  if (const std::shared_ptr<Recipe> recipe = buffer.recipe) recipe->replay(*buffer.device);
}

}  // namespace weft
