#include "weft/models/config_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace weft::detail {

int64_t size_or(const JsonField& field, int64_t absent, int64_t most) {
  return field || absent == 0 ? field.integer(1, most) : absent;
}

float number_or(const JsonField& field, float absent, double most) {
  return field ? static_cast<float>(field.number(0, most)) : absent;
}

bool flag_or(const JsonField& field, bool absent) { return field ? field.boolean() : absent; }

Gelu parse_gelu(const JsonField& field) {
  if (!field) return Gelu::tanh;
  if (field.string() == "gelu") return Gelu::exact;
  for (const char* name : {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}) {
    if (field.string() == name) return Gelu::tanh;
  }
  field.refuse(R"(weft implements only "gelu", "gelu_new", "gelu_pytorch_tanh" and "gelu_fast" in this model)");
}

double as_written(float value) { return std::stod(fmt::format("{}", value)); }

nlohmann::json parse_for_editing(std::string_view text) {
  JsonField::parse(text, "config.json").members();
  return nlohmann::json::parse(text);
}

bool config_flag(std::string_view text, const char* key) {
  return flag_or(JsonField::parse(text, "config.json")[key], false);
}

std::string with_config_flag(std::string_view text, const char* key, bool value) {
  nlohmann::json root = parse_for_editing(text);
  root.erase(key);
  if (value) root[key] = true;
  return root.dump(2) + "\n";
}

std::string with_only_keys(std::string_view text, std::initializer_list<const char*> keys) {
  const nlohmann::json root = parse_for_editing(text);
  nlohmann::json kept = nlohmann::json::object();
  for (const char* key : keys) {
    if (root.contains(key)) kept[key] = root[key];
  }
  return kept.dump(2) + "\n";
}

std::string with_config_number(std::string_view text, const char* key, std::optional<int64_t> value) {
  nlohmann::json root = parse_for_editing(text);
  root[key] = value ? nlohmann::json(*value) : nlohmann::json();
  return root.dump(2) + "\n";
}

std::vector<int64_t> config_numbers(std::string_view text, const char* key) {
  const nlohmann::json values = parse_for_editing(text)[key];
  std::vector<int64_t> numbers;
  for (const nlohmann::json& value : values) {
    if (value.is_number_integer()) numbers.push_back(value.get<int64_t>());
  }
  return numbers;
}

std::string with_config_numbers(std::string_view text, const char* key, const std::vector<int64_t>& values) {
  nlohmann::json config = parse_for_editing(text);
  config[key] = values;
  return config.dump(2) + "\n";
}

std::string config_text(std::string_view text, const char* key) {
  const nlohmann::json value = parse_for_editing(text)[key];
  return value.is_string() ? value.get<std::string>() : "";
}

std::string with_config_map(std::string_view text, const char* key, const std::map<std::string, std::string>& members) {
  nlohmann::json root = parse_for_editing(text);
  root.erase(key);
  for (const auto& [name, value] : members) root[key][name] = value;
  return root.dump(2) + "\n";
}

}  // namespace weft::detail
