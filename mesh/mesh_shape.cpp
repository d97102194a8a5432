#include <algorithm>
#include <cctype>
#include <charconv>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

std::string_view without_outer_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

bool is_axis_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '_'; });
}

MeshAxis parse_axis(std::string_view part, std::string_view text) {
  const size_t equals = part.find('=');
  const std::string_view name = without_outer_spaces(part.substr(0, equals));
  check(equals != std::string_view::npos && is_axis_name(name),
        R"(mesh "{}": "{}" is not of the form name=size; write the axes like "dp=2,tp=2".)", text, part);
  const std::string_view digits = without_outer_spaces(part.substr(equals + 1));
  int size = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), size);
  check(error == std::errc{} && end == digits.data() + digits.size(),
        R"(mesh "{}": the size of "{}" must be a whole number from 1 to {}, not "{}".)", text, name, kMaxMeshRanks,
        digits);
  return {std::string(name), size};
}

}  // namespace

MeshShape parse_mesh_shape(std::string_view text) {
  MeshShape shape;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    shape.push_back(parse_axis(text.substr(begin, end - begin), text));
    begin = end + 1;
  }
  rank_count(shape);
  return shape;
}

std::string to_string(const MeshShape& shape) {
  std::string text;
  for (const auto& [name, size] : shape) text += fmt::format("{}{}={}", text.empty() ? "" : ",", name, size);
  return text;
}

int rank_count(const MeshShape& shape) {
  check(shape.size() <= kMaxMeshAxes, "a mesh has at most {} axes, not {}.", kMaxMeshAxes, shape.size());
  const std::string text = to_string(shape);
  int64_t ranks = 1;
  for (const auto& [name, size] : shape) {
    check(is_axis_name(name), R"(mesh "{}": "{}" can't name an axis; use letters, digits and "_".)", text, name);
    check(std::ranges::count(shape, name, &MeshAxis::name) == 1,
          R"(mesh "{}": "{}" appears twice; name each axis once.)", text, name);
    check(size >= 1, R"(mesh "{}": the size of "{}" must be at least 1, not {}.)", text, name, size);
    ranks *= size;
    check(ranks <= kMaxMeshRanks, R"(mesh "{}" has more than the limit of {} ranks.)", text, kMaxMeshRanks);
  }
  return static_cast<int>(ranks);
}

}  // namespace weft
