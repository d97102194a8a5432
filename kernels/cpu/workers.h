#pragma once

#include <algorithm>
#include <memory>

#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/thread_pool.h"
#include "weft/runtime/device.h"
#include "weft/runtime/shape.h"
#include "weft/runtime/view.h"

namespace weft::detail::cpu {

/// Part `index` of `count` nearly equal parts of [0, size), cut at multiples of `grain`.
inline Range part_of(int64_t size, int64_t index, int64_t count, int64_t grain = 1) {
  const int64_t grains = ceil_div(size, grain);
  return {std::min(size, grains * index / count * grain), std::min(size, grains * (index + 1) / count * grain)};
}

/// Calls body(piece) for consecutive pieces of `range` that have `length` indices, or fewer at the end.
template <class Body>
void for_pieces(Range range, int64_t length, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end; begin += length) {
    body(Range{begin, std::min(range.end, begin + length)});
  }
}

/// Hands out uninitialised memory in whole cache lines. With no memory, it only counts.
class Scratch {
 public:
  explicit Scratch(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* const start = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(count * int64_t{sizeof(T)}, kCacheLine);
    return reinterpret_cast<T*>(start);
  }
  View matrix(int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return {take<std::byte>(rows * cols * size_of(dtype)), rows, cols, cols, dtype};
  }
  int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

/// A rank's threads and their workspace. What a task computes must not depend on the thread that runs it.
class Workers {
 public:
  Workers(Device& device, int threads, bool spin) : device_(device), pool_(threads, spin) {}

  int threads() const { return pool_.threads(); }

  /// Into how many tasks to cut `items` that together touch `elements`. At least 1.
  int64_t tasks_for(int64_t items, int64_t elements) const;

  /// An f32 matrix for all tasks to see, valid until the next call of this function.
  View shared_matrix(int64_t rows, int64_t cols);

  /// Calls body(task) for each task below `count`.
  template <class Body>
  void run(int64_t count, const Body& body) {
    pool_.run(count, [&](int64_t task, int /*thread*/) { body(task); });
  }

  /// Makes room for a later `run` with this `lay_out`, and returns the bytes that each thread gets.
  template <class LayOut>
  int64_t make_room(const LayOut& lay_out) {
    Scratch measure;
    lay_out(measure);
    reserve(per_thread_, measure.used() * threads());
    return measure.used();
  }

  /// Calls body(task, lay_out(scratch)), where `lay_out` takes what a task needs from its thread's Scratch.
  template <class LayOut, class Body>
  void run(int64_t count, const LayOut& lay_out, const Body& body) {
    const int64_t bytes = make_room(lay_out);
    pool_.run(count, [&](int64_t task, int thread) {
      Scratch scratch(per_thread_.memory.get() + thread * bytes);
      body(task, lay_out(scratch));
    });
  }

  /// Calls body(range) for ranges that cover `items`, each of which touches `elements_each`.
  template <class Body>
  void split(int64_t items, int64_t elements_each, const Body& body) {
    const int64_t tasks = tasks_for(items, items * elements_each);
    run(tasks, [&](int64_t task) { body(part_of(items, task, tasks)); });
  }

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  std::byte* reserve(Block& block, int64_t bytes);

  Device& device_;
  Block shared_;
  Block per_thread_;
  ThreadPool pool_;
};

}  // namespace weft::detail::cpu
