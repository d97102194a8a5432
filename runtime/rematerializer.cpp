#include "weft/runtime/rematerializer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "weft/runtime/scope_exit.h"

namespace weft::detail {
namespace {

std::unordered_set<const Buffer*> outputs_of_costly(const std::vector<Emitted>& all) {
  std::unordered_set<const Buffer*> outputs;
  for (const auto& [instruction, buffers] : all) {
    if (!instruction.is_product() && !instruction.asynchronous()) continue;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (instruction.uses[i].access != Access::read) outputs.insert(buffers[i].get());
    }
  }
  return outputs;
}

}  // namespace

std::shared_ptr<Rematerializer> Rematerializer::capture(Recorder& recorder, const std::function<void()>& body,
                                                        Mode mode) {
  Recorder::Capture captured{.cheap = mode == Mode::cheap, .silent = mode == Mode::silent};
  recorder.captures_.push_back(&captured);
  const ScopeExit close([&] { recorder.captures_.pop_back(); });
  body();
  if (captured.cheap) {
    const auto kept = outputs_of_costly(captured.emitted);
    std::erase_if(captured.allocated, [&](const auto& buffer) { return kept.contains(buffer.get()); });
  }

  auto result = std::make_shared<Rematerializer>();
  std::unordered_map<const Buffer*, int> index;
  for (const auto& buffer : captured.allocated) {
    index.emplace(buffer.get(), result->products_.size());
    result->products_.push_back({buffer, buffer->bytes});
  }
  for (Emitted& emitted : captured.emitted) {
    Step step{std::move(emitted)};
    bool fills_a_product = false;
    for (size_t i = 0; i < step.emitted.buffers.size(); ++i) {
      const auto product = index.find(step.emitted.buffers[i].get());
      step.products.push_back(product == index.end() ? -1 : product->second);
      if (product == index.end()) continue;
      step.emitted.buffers[i] = nullptr;
      if (step.emitted.instruction.uses[i].access == Access::read) continue;
      result->products_[product->second].steps_to_fill = result->steps_.size() + 1;
      fills_a_product = true;
    }
    if (fills_a_product) result->steps_.push_back(std::move(step));
  }
  return result;
}

void Rematerializer::evict(std::span<const Tensor> keep) {
  replayed_ = 0;
  for (Product& product : products_) {
    product.copy = nullptr;
    const auto buffer = product.buffer.lock();
    if (!buffer || std::ranges::find(keep, buffer, &Tensor::buffer) != keep.end()) continue;
    buffer->allocation = nullptr;
    buffer->refill = shared_from_this();
  }
}

const std::shared_ptr<Buffer>& Rematerializer::copy_of(Product& product, Device& device) {
  if (!product.copy) {
    product.copy = std::make_shared<Buffer>(Buffer{device.shared_from_this(), product.bytes});
    device.recorder().allocate(product.copy);
  }
  return product.copy;
}

void Rematerializer::refill(Buffer& wanted) {
  // A capture that is under way must not see the replay. When its own instructions are replayed, they will find these
  // buffers present or evicted, and restore them if need be.
  Device& device = *wanted.device;
  Recorder& recorder = device.recorder();
  const ScopeExit resume([&, captures = std::exchange(recorder.captures_, {})] { recorder.captures_ = captures; });

  const auto is_wanted = [&](const Product& product) { return product.buffer.lock().get() == &wanted; };
  const size_t needed = std::ranges::find_if(products_, is_wanted)->steps_to_fill;
  std::unordered_map<uint64_t, Emitted> in_flight;  // By the id that was captured.
  while (replayed_ < needed || !in_flight.empty()) {
    const Step& step = steps_[replayed_++];
    const Instruction& captured = step.emitted.instruction;
    if (captured.phase == Instruction::Phase::wait) {
      recorder.wait(std::move(in_flight.extract(captured.id).mapped()));
      continue;
    }
    Emitted emitted = step.emitted;
    emitted.instruction.id = recorder.next_serial();
    if (captured.asynchronous()) emitted.instruction.action.collective = captured.action.collective->duplicate();
    for (size_t i = 0; i < step.products.size(); ++i) {
      if (step.products[i] >= 0) emitted.buffers[i] = copy_of(products_[step.products[i]], device);
    }
    if (captured.phase == Instruction::Phase::start) in_flight.emplace(captured.id, emitted);
    recorder.submit(std::move(emitted));
  }

  for (Product& product : products_) {
    const auto buffer = product.buffer.lock();
    if (buffer && buffer->refill.get() == this && product.steps_to_fill <= replayed_) {
      buffer->allocation = copy_of(product, device)->allocation;
      buffer->refill = nullptr;
    }
    if (replayed_ == steps_.size()) product.copy = nullptr;
  }
}

void restore(Buffer& buffer) {
  if (const std::shared_ptr<Rematerializer> refill = buffer.refill) refill->refill(buffer);
}

}  // namespace weft::detail
