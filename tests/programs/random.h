#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

namespace weft::programs {

/// Draws that follow from the seed alone. The standard's distributions would differ between libraries.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int64_t low, int64_t high) { return static_cast<int>(low + engine_() % (high - low + 1)); }
  bool chance(double probability) { return between(0, 9999) < probability * 10000; }

  template <class T>
  T one_of(const std::vector<T>& items) {
    return items[between(0, std::ssize(items) - 1)];
  }
  template <class T>
  T one_of(std::initializer_list<T> items) {
    return one_of(std::vector<T>(items));
  }

  template <class T>
  std::vector<T> shuffled(std::vector<T> items) {
    for (size_t i = 1; i < items.size(); ++i) std::swap(items[i], items[between(0, i)]);
    return items;
  }

  /// `count` of the items, in any order.
  template <class T>
  std::vector<T> some_of(const std::vector<T>& items, size_t count) {
    std::vector<T> chosen = shuffled(items);
    chosen.resize(count);
    return chosen;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace weft::programs
