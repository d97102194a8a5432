#include "weft/train/batch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "weft/mesh/host_exchange.h"
#include "weft/runtime/error.h"
#include "weft/runtime/words.h"

namespace weft {

using namespace detail;

Batch& Batch::set(const std::string& name, DTensor tensor) {
  check(static_cast<bool>(tensor), "Batch: \"{}\" can't be a null DTensor.", name);
  (name == "tokens" ? tokens : name == "targets" ? targets : others[name]) = std::move(tensor);
  return *this;
}

const DTensor& Batch::find(std::string_view name) const {
  static const DTensor absent;
  if (name == "tokens") return tokens;
  if (name == "targets") return targets;
  const auto found = others.find(name);
  return found == others.end() ? absent : found->second;
}

const DTensor& Batch::operator[](std::string_view name) const {
  if (const DTensor& found = find(name)) return found;
  std::vector<std::string_view> names;
  for_each([&](std::string_view own, const DTensor&) { names.push_back(own); });
  fail("the batch has no tensor \"{}\"; it has {}.", name, detail::quoted_list(names));
}

const DTensor& Batch::first() const {
  check(tokens || targets || !others.empty(), "the batch has no tensors.");
  return tokens ? tokens : targets ? targets : others.begin()->second;
}

int64_t Batch::samples() const {
  for_each([&](std::string_view name, const DTensor& tensor) {
    if (tensor.ndim() > 0 && tensor.shape()[0] == first().shape()[0]) return;
    fail(
        "a batch needs the same number of samples in dimension 0 of each tensor, but \"{}\" is {} and the first is {}.",
        name, to_string(tensor.shape()), to_string(first().shape()));
  });
  return first().shape()[0];
}

namespace {

DTensor zeros_by_sample(const DeviceMesh& data_mesh, int64_t samples, Shape shape, DType dtype) {
  shape.insert(shape.begin(), samples);
  const Layout layout =
      Layout::replicated(shape.size()).with(data_mesh, std::vector<Placement>(data_mesh.ndim(), kBySample));
  return {Tensor::zeros(data_mesh.device(), layout.local_shape(data_mesh, shape), dtype), data_mesh, shape, layout};
}

int64_t count_samples_in(const std::vector<HostSamples>& tensors) {
  check(!tensors.empty(), "a batch needs at least one tensor.");
  int64_t samples = -1;
  for (const auto& [name, shape, values, float_type] : tensors) {
    check(std::ranges::count(tensors, name, &HostSamples::name) == 1, "a batch has two tensors named \"{}\".", name);
    check(float_type != DType::i32, "the batch's \"{}\" can't store floats as i32; give it integers.", name);
    const int64_t size = std::visit([](auto span) { return std::ssize(span); }, values);
    check(std::ranges::all_of(shape, [](int64_t extent) { return extent > 0; }) && size % product(shape) == 0,
          "the batch's \"{}\" has {} values, which are not whole samples of shape {}.", name, size, to_string(shape));
    const int64_t own = size / product(shape);
    check(samples < 0 || own == samples, "the batch's \"{}\" has {} samples, but its \"{}\" has {}.", name, own,
          tensors[0].name, samples);
    samples = own;
  }
  return samples;
}

/// Sets this rank's share of `tensor` from `values`, which begin at sample `first`.
template <class Value>
void fill_share(const DTensor& tensor, std::span<const Value> values, int64_t first) {
  const Tensor& local = tensor.to_local();
  const int64_t skipped = (tensor.local_range(0).begin - first) * product(std::span(tensor.shape()).subspan(1));
  local.set_values(values.subspan(skipped, local.size()));
}

DTensor zeros_for(const DeviceMesh& data_mesh, int64_t samples, const HostSamples& host) {
  const bool integers = std::holds_alternative<std::span<const int32_t>>(host.values);
  return zeros_by_sample(data_mesh, samples, host.sample_shape, integers ? DType::i32 : host.float_type);
}

/// The values of all ranks, each of which has `counts[rank]` samples of `sample_size`.
template <class Value>
std::vector<Value> all_gather_samples(const DeviceMesh& mesh, std::span<const Value> own,
                                      const std::vector<int64_t>& counts, int64_t sample_size) {
  std::vector<size_t> sizes(counts.size());
  std::ranges::transform(counts, sizes.begin(), [&](int64_t count) { return count * sample_size * sizeof(Value); });
  std::string bytes;
  for (const std::string& part :
       all_gather_bytes(mesh, {reinterpret_cast<const char*>(own.data()), own.size_bytes()}, sizes, "local_batch")) {
    bytes += part;
  }
  std::vector<Value> all(bytes.size() / sizeof(Value));
  if (!all.empty()) std::memcpy(all.data(), bytes.data(), bytes.size());
  return all;
}

}  // namespace

Batch global_batch(const DeviceMesh& data_mesh, const std::vector<HostSamples>& tensors) {
  const int64_t samples = count_samples_in(tensors);
  Batch batch;
  for (const HostSamples& host : tensors) {
    batch.set(host.name, zeros_for(data_mesh, samples, host));
    std::visit([&](auto values) { fill_share(batch[host.name], values, 0); }, host.values);
  }
  return batch;
}

Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, const std::vector<HostSamples>& tensors) {
  const int64_t own = count_samples_in(tensors);
  check(own <= rows, "local_batch: this rank has {} samples, but there is room for {}.", own, rows);
  // The ranks say how many they lack. A plan has no peers and hears zeros, which so stand for full shares.
  std::vector<int64_t> counts = all_gather_values(data_mesh, rows - own, "local_batch");
  for (int64_t& count : counts) count = rows - count;
  counts[data_mesh.rank()] = own;
  const int64_t samples = std::reduce(counts.begin(), counts.end());
  const bool even = std::ranges::count(counts, own) == data_mesh.size();

  Batch batch;
  for (const HostSamples& host : tensors) {
    const DTensor tensor = zeros_for(data_mesh, samples, host);
    const auto fill = [&]<class Value>(std::span<const Value> values) {
      if (even) return fill_share(tensor, values, tensor.local_range(0).begin);
      fill_share<Value>(tensor, all_gather_samples(data_mesh, values, counts, product(host.sample_shape)), 0);
    };
    std::visit(fill, host.values);
    batch.set(host.name, tensor);
  }
  return batch;
}

Batch local_batch(const DeviceMesh& data_mesh, int64_t rows, int64_t seq, std::span<const int32_t> tokens,
                  std::span<const int32_t> targets) {
  return local_batch(data_mesh, rows, {{"tokens", {seq}, tokens}, {"targets", {seq}, targets}});
}

Batch zero_batch(const DeviceMesh& data_mesh, int64_t samples, int64_t seq) {
  check(samples > 0 && seq > 0, "a batch needs at least one sequence of one token, not {} of {}.", samples, seq);
  return {zeros_by_sample(data_mesh, samples, {seq}, DType::i32),
          zeros_by_sample(data_mesh, samples, {seq}, DType::i32)};
}

}  // namespace weft
