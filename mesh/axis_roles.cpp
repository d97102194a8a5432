#include "weft/mesh/axis_roles.h"

#include <algorithm>

#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

struct AxisRole {
  std::string_view name;
  const char* meaning;
  bool divides_batch;
  bool shards_weights = false;
};

/// Outermost first.
constexpr AxisRole kAxisRoles[] = {{kPipelineAxis, "pipeline", false},
                                   {kReplicaAxis, "DDP", true},
                                   {kShardAxis, "FSDP", true, true},
                                   {kExpertAxis, "expert parallel", true, true},
                                   {kContextAxis, "context parallel", false, true},
                                   {kTensorAxis, "tensor parallel", false}};

std::string list_axis_roles() {
  std::string text;
  for (const AxisRole& role : kAxisRoles)
    text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", role.name, role.meaning);
  return text;
}

MeshShape axes_that(bool AxisRole::* property, const MeshShape& mesh) {
  MeshShape axes;
  for (const AxisRole& role : kAxisRoles) {
    const auto axis = std::ranges::find(mesh, role.name, &MeshAxis::name);
    if (role.*property && axis != mesh.end()) axes.push_back(*axis);
  }
  return axes;
}

}  // namespace

int size_of_axis(const MeshShape& mesh, std::string_view name) {
  const auto axis = std::ranges::find(mesh, name, &MeshAxis::name);
  return axis == mesh.end() ? 1 : axis->size;
}

MeshShape data_axes(const MeshShape& mesh) { return axes_that(&AxisRole::divides_batch, mesh); }

MeshShape fsdp_axes(const MeshShape& mesh) { return axes_that(&AxisRole::shards_weights, mesh); }

MeshShape standard_mesh(const MeshShape& axes) {
  for (const MeshAxis& axis : axes) {
    check(std::ranges::count(kAxisRoles, axis.name, &AxisRole::name) > 0, "there is no axis \"{}\"; the axes are {}.",
          axis.name, list_axis_roles());
  }
  MeshShape mesh;
  for (const AxisRole& role : kAxisRoles) {
    const int size = size_of_axis(axes, role.name);
    if (size != 1 || role.name == kShardAxis) mesh.push_back({std::string(role.name), size});
  }
  return mesh;
}

}  // namespace weft::detail
