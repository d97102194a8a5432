#include "kernels/cases.h"

#include <fmt/format.h>

namespace weft::bench {
namespace {

double bytes_of(std::span<const View> views) {
  double bytes = 0;
  for (const View& view : views) bytes += static_cast<double>(view.size() * size_of(view.dtype));
  return bytes;
}

}  // namespace

Work moving(std::initializer_list<View> views, std::function<void(Kernels&)> call) {
  return {.call = std::move(call), .bytes = bytes_of(views)};
}

Work mapping(Formula formula, const std::vector<View>& views) {
  return {.call = [=](Kernels& kernels) { kernels.map(formula, views); }, .bytes = bytes_of(views)};
}

void CaseList::add(const std::string& name, const std::function<Work(Operands&)>& prepare) const {
  const auto run = [prepare, mesh = mesh, dtype = dtype](int64_t iterations) {
    Operands operands(mesh, dtype);
    const Work work = prepare(operands);
    work.call(mesh.kernels());
    const auto repeat = [&] {
      for (int64_t i = 0; i < iterations; ++i) work.call(mesh.kernels());
    };
    const double seconds = time_together(mesh, repeat) / static_cast<double>(iterations);
    return Measurement{seconds, {{"GFLOP/s", work.flops / seconds / 1e9}, {"GB/s", work.bytes / seconds / 1e9}}};
  };
  cases.push_back({fmt::format("{}/{}", name, name_of(dtype)), run});
}

}  // namespace weft::bench
