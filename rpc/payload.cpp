#include "weft/rpc/payload.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/rpc/agent.h"
#include "weft/rpc/pass.h"

namespace weft::rpc::detail {
namespace {

void expect_well_formed(bool condition) {
  check(condition, "a message doesn't hold the values that it should; check that all workers run the same program.");
}

/// For a tensor in host memory, which no mesh's kernels can reach.
Blob copy_rows(const Tensor& tensor) {
  const int64_t element = size_of(tensor.dtype()), row_bytes = tensor.cols() * element;
  Blob blob = Blob::allocate(tensor.rows() * row_bytes);
  const std::byte* const data = tensor.data();
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    std::copy_n(data + row * tensor.stride() * element, row_bytes, blob.data.get() + row * row_bytes);
  }
  return blob;
}

}  // namespace

Blob Blob::allocate(size_t size) {
  // A device counts its memory without a lock, so a rank's own can't serve another thread.
  return {make_cpu_device()->allocate(size), size};
}

void Blob::make_private() {
  const Blob shared = std::exchange(*this, allocate(size));
  std::copy_n(shared.data.get(), size, data.get());
}

void Payload::read_bytes(void* destination, size_t size) {
  expect_well_formed(size <= bytes.size() - bytes_read_);
  bytes_read_ += bytes.copy(static_cast<char*>(destination), size, bytes_read_);
}

size_t Payload::read_count(size_t least_size) {
  const auto count = read<uint64_t>();
  expect_well_formed(count <= (bytes.size() - bytes_read_) / least_size);
  return count;
}

void Payload::put(bool value) { write<uint8_t>(value ? 1 : 0); }
void Payload::get(bool& value) { value = read<uint8_t>() != 0; }

void Payload::put(const std::string& text) {
  write<uint64_t>(text.size());
  bytes += text;
}

void Payload::get(std::string& text) {
  text.resize(read_count());
  read_bytes(text.data(), text.size());
}

void Payload::put(const std::shared_ptr<Reference>& reference) {
  put(reference != nullptr);
  if (!reference) return;
  check(&Agent::of(reference->agent) == &agent_, "this RRef is another worker's; pass it to this one in a call.");
  references.push_back(reference);
}

void Payload::get(std::shared_ptr<Reference>& reference) {
  reference = nullptr;
  if (!read<bool>()) return;
  expect_well_formed(references_read_ < references.size());
  reference = references[references_read_++];
}

void Payload::put(const Tensor& tensor) {
  put(static_cast<bool>(tensor));
  if (!tensor) return;
  const DeviceMesh& mesh = agent_.setup().own_mesh;
  write(std::tuple(tensor.dtype(), tensor.shape()));
  if (&tensor.device() != &mesh.device()) {
    check(tensor.device().kind() == DeviceKind::cpu, "a tensor that is sent must be on the CPU or this worker's GPU.");
    return blobs.push_back(copy_rows(tensor));
  }
  const Tensor dense = contiguous(mesh, tensor);
  const auto size = static_cast<size_t>(dense.size() * size_of(dense.dtype()));
  std::byte* const data = dense.data();
  if (mesh.device().kind() == DeviceKind::cpu) {
    blobs.push_back({{dense.buffer()->allocation->memory, data}, size, dense.buffer()});
  } else {
    mesh.device().download(blobs.emplace_back(Blob::allocate(size)).data.get(), data, size);
  }
}

void Payload::get(Tensor& tensor) {
  tensor = {};
  if (!read<bool>()) return;
  const auto [dtype, shape] = read<std::tuple<DType, Shape>>();
  expect_well_formed(dtype <= DType::i32 && blobs_read_ < blobs.size());
  Device& device = agent_.setup().own_mesh.device();
  const Blob blob = std::move(blobs[blobs_read_++]);
  tensor = Tensor::placeholder(device, shape, dtype);
  expect_well_formed(tensor.buffer()->bytes == blob.size);

  const bool on_host = device.kind() == DeviceKind::cpu;
  tensor.buffer()->allocation = std::make_shared<weft::detail::Allocation>(
      weft::detail::Allocation{blob.size, on_host ? blob.data : device.allocate(blob.size)});
  if (!on_host) device.upload(tensor.data(), blob.data.get(), blob.size);
}

void Payload::put(const DTensor& tensor) {
  if (!tensor) return put(Tensor());
  check(tensor.mesh().shares_root_with(agent_.setup().own_mesh),
        "a tensor on the mesh {} can't be sent as it is; send this rank's part, with rpc::to_local.",
        to_string(tensor.mesh().shape()));
  put(tensor.full_tensor());
  write(remember_sent(agent_.worker(), tensor));
}

void Payload::get(DTensor& tensor) {
  const auto local = read<Tensor>();
  tensor = local ? attach_received(agent_.worker(), local, read<RRef<SentTensor>>()) : DTensor();
}

}  // namespace weft::rpc::detail
