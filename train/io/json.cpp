#include "weft/train/io/json.h"

#include <nlohmann/json.hpp>

#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

/// Copying and printing recurse, so a document that nests without end would overflow the stack.
bool nests_within(const nlohmann::json& value, int levels) {
  if (!value.is_structured()) return true;
  for (const nlohmann::json& child : value) {
    if (levels == 0 || !nests_within(child, levels - 1)) return false;
  }
  return true;
}

}  // namespace

struct JsonField::Document {
  nlohmann::json root;
  std::string source;
};

JsonField JsonField::parse(std::string_view text, std::string source) {
  constexpr int kMaxDepth = 64;
  check(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), "{} is in UTF-16; save it as UTF-8.", source);
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    fail("{} is not valid JSON: {}.", source, reason.substr(reason.find("] ") + 2, 300));
  }
  check(nests_within(root, kMaxDepth), "{} nests more than {} levels deep.", source, kMaxDepth);
  auto document = std::make_shared<const Document>(Document{std::move(root), std::move(source)});
  return {document, &document->root, ""};
}

JsonField JsonField::operator[](const std::string& key) const {
  if (!*this || !value_->is_object()) refuse("it must be an object");
  const auto member = value_->find(key);
  return {document_, member == value_->end() ? nullptr : &*member, key_.empty() ? key : key_ + "." + key};
}

JsonField::operator bool() const { return present() && !value_->is_null(); }

int64_t JsonField::integer(int64_t least, int64_t most) const {
  const bool fits = *this && (value_->is_number_unsigned() ? std::in_range<int64_t>(value_->get<uint64_t>())
                                                           : value_->is_number_integer());
  if (!fits || value_->get<int64_t>() < least || value_->get<int64_t>() > most) {
    refuse(fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return value_->get<int64_t>();
}

double JsonField::number(double least, double most) const {
  if (!*this || !value_->is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    refuse(fmt::format("it must be a number from {:g} to {:g}", least, most));
  }
  return value_->get<double>();
}

bool JsonField::boolean() const {
  if (!*this || !value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

const std::string& JsonField::string() const {
  if (!*this || !value_->is_string()) refuse("it must be a string");
  return value_->get_ref<const std::string&>();
}

std::vector<JsonField> JsonField::elements() const {
  if (!*this || !value_->is_array()) refuse("it must be a list");
  std::vector<JsonField> fields;
  for (const nlohmann::json& element : *value_) {
    fields.push_back({document_, &element, fmt::format("{}[{}]", key_, fields.size())});
  }
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!*this || !value_->is_object()) refuse("it must be an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    fields.emplace_back(member.key(), (*this)[member.key()]);
  }
  return fields;
}

void JsonField::refuse(std::string_view reason) const {
  constexpr size_t kShown = 100;
  std::string value = present() ? value_->dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (value.size() > kShown) value.replace(kShown, std::string::npos, "...");
  fail("{}: {} is {}, but {}.", document_->source, key_.empty() ? "the whole" : '"' + key_ + '"', value, reason);
}

}  // namespace weft::detail
