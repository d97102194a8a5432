#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft::detail {

/// A value in a JSON document that came from outside. Asking for the wrong type or range throws an Error that names
/// the file, the key and the value.
class JsonField {
 public:
  /// `source` is what errors call the document.
  static JsonField parse(std::string_view text, std::string source);

  /// A member of an object, which may be absent.
  JsonField operator[](const std::string& key) const;
  bool present() const { return value_ != nullptr; }
  /// Present and not null.
  explicit operator bool() const;

  int64_t integer(int64_t least, int64_t most) const;
  double number(double least, double most) const;
  bool boolean() const;
  const std::string& string() const;
  std::vector<JsonField> elements() const;
  std::vector<std::pair<std::string, JsonField>> members() const;

  /// Throws "`source`: `key` is `value`, but `reason`."
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  struct Document;

  JsonField(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;
};

}  // namespace weft::detail
