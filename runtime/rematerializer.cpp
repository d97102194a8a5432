#include "weft/runtime/rematerializer.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "weft/runtime/scope_exit.h"

namespace weft::detail {
namespace {

using Buffers = std::unordered_set<const Buffer*>;

/// Whether `buffer`, which is among those `created`, may itself be refilled from one of `products`. If a step read it,
/// the two Rematerializers would own each other through their buffers, and never be freed.
bool is_refilled_from(const Buffer& buffer, const Buffers& products, const Buffers& created) {
  if (!created.contains(&buffer)) return false;
  const auto leads_there = [&](const Buffer* input) {
    return products.contains(input) || is_refilled_from(*input, products, created);
  };
  return std::ranges::any_of(std::array{buffer.refill.get(), buffer.gather.get()}, [&](const Rematerializer* source) {
    return source != nullptr && std::ranges::any_of(source->inputs(), leads_there);
  });
}

/// Removes from `products` the outputs of the instructions that must not run twice, and returns whether it found any.
/// Those are sends and receives, instructions that also change other memory, and ones whose input is changed later on
/// or is refilled from a product.
bool keep_outputs_of_unrepeatable(const std::vector<Emitted>& all, bool cheap_only, const Buffers& created,
                                  Buffers& products) {
  const size_t before = products.size();
  Buffers changed;
  for (const auto& [instruction, buffers] : std::views::reverse(all)) {
    bool repeatable =
        !instruction.is_point_to_point() && !(cheap_only && (instruction.is_product() || instruction.asynchronous()));
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (!buffers[i] || products.contains(buffers[i].get())) continue;
      if (instruction.uses[i].access != Access::read) changed.insert(buffers[i].get());
      repeatable =
          repeatable && !changed.contains(buffers[i].get()) && !is_refilled_from(*buffers[i], products, created);
    }
    for (size_t i = 0; i < buffers.size() && !repeatable; ++i) {
      if (instruction.uses[i].access != Access::read) products.erase(buffers[i].get());
    }
  }
  return products.size() < before;
}

}  // namespace

std::shared_ptr<Rematerializer> Rematerializer::capture(Recorder& recorder, const std::function<void()>& body,
                                                        Mode mode) {
  Recorder::Capture captured{.cheap = mode == Mode::cheap, .silent = mode == Mode::silent};
  recorder.captures_.push_back(&captured);
  const ScopeExit close([&] { recorder.captures_.pop_back(); });
  body();
  Buffers created;
  for (const auto& buffer : captured.allocated) created.insert(buffer.get());
  Buffers products = created;
  // A buffer that is kept is no longer the replay's to write, which may rule out further instructions.
  while (keep_outputs_of_unrepeatable(captured.emitted, captured.cheap, created, products)) continue;
  std::erase_if(captured.allocated, [&](const auto& buffer) { return !products.contains(buffer.get()); });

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
  result->captured_writes_ = result->writes_to_inputs();
  return result;
}

std::unordered_set<const Buffer*> Rematerializer::inputs() const {
  Buffers inputs;
  for (const Step& step : steps_) {
    for (const auto& input : step.emitted.buffers) inputs.insert(input.get());
  }
  inputs.erase(nullptr);
  return inputs;
}

uint64_t Rematerializer::writes_to_inputs() const {
  uint64_t writes = 0;
  for (const Buffer* input : inputs()) writes += input->writes;
  return writes;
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
