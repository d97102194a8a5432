#include "tests/cuda_host/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tests/cuda_host/streams.h"

namespace weft::cuda_host {
namespace {

uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15U + 1;
  return bits >> 8;
}

}  // namespace

uint64_t seed() {
  const char* text = std::getenv("WEFT_HOST_SEED");
  return text ? std::strtoull(text, nullptr, 10) : 1;
}

Machine& machine() {
  static Machine instance;
  return instance;
}

void insist(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "cuda_host: %s\n", rule);
  std::abort();
}

bool reached(const Frontier& frontier) {
  return std::ranges::none_of(frontier, [](const auto& task) { return task->step != nullptr; });
}

uint64_t Machine::random() {
  static const uint64_t start = scramble(seed());
  return scramble(start + ++draws_);
}

bool Machine::one_in(unsigned chances) { return random() % chances == 0; }

std::shared_ptr<Task> Machine::add(Step step, int lane, const Frontier& after) {
  auto task = std::make_shared<Task>(Task{std::move(step), lane});
  for (const auto& earlier : after) {
    if (!earlier->step) continue;
    earlier->followers.push_back(task);
    ++task->blockers;
  }
  if (task->blockers == 0) ready_.push_back(task);
  return task;
}

bool Machine::run_until(const std::function<bool()>& done) {
  // Lanes are ranked, and a lane runs only while all above it are stuck. Unlike a fair shuffle, that lets one stream
  // get far ahead of another. The ranking changes now and then.
  favour_ = random();
  for (int fruitless_rounds = 0; !done();) {
    if (one_in(32)) favour_ = random();
    std::ranges::sort(ready_, {}, [&](const auto& task) { return scramble(favour_ + task->lane); });
    const auto finished = std::ranges::find_if(ready_, [](const auto& task) { return task->step(); });
    if (finished == ready_.end()) {
      // A task that is stuck may still have freed one that was tried before it.
      if (++fruitless_rounds == 2) return false;
      continue;
    }
    fruitless_rounds = 0;
    const std::shared_ptr<Task> task = std::move(*finished);
    ready_.erase(finished);
    task->step = nullptr;
    for (const auto& follower : task->followers) {
      if (--follower->blockers == 0) ready_.push_back(follower);
    }
    task->followers.clear();
  }
  return true;
}

void Machine::wait_until(const std::function<bool()>& done) {
  for (int naps = 0; !run_until(done); ++naps) {
    insist(naps < 20'000, "the host is blocked, with no deadline, behind work that can't finish.");
    mutex.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    mutex.lock();
  }
}

const Block* Machine::block_of(const void* address, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(address);
  const auto after = blocks.upper_bound(first);
  if (after == blocks.begin()) return nullptr;
  const auto& [base, block] = *std::prev(after);
  if (first >= base + block.bytes) return nullptr;
  insist(first + bytes <= base + block.bytes, "an access runs past the end of an allocation.");
  return &block;
}

}  // namespace weft::cuda_host
