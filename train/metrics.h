#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace weft {

/// A step's metrics and auxiliary losses, by name. Copies are cheap, and later steps never change them.
class Metrics {
 public:
  using Values = std::map<std::string, double, std::less<>>;

  Metrics() = default;
  explicit Metrics(std::shared_ptr<const Values> values) : values_(std::move(values)) {}

  /// Throws if there is none of that name.
  double operator[](std::string_view name) const;
  bool contains(std::string_view name) const { return values().contains(name); }
  size_t size() const { return values().size(); }
  Values::const_iterator begin() const { return values().begin(); }
  Values::const_iterator end() const { return values().end(); }

 private:
  const Values& values() const;

  std::shared_ptr<const Values> values_;
};

}  // namespace weft
