#include "weft/train/checkpoint/snapshot.h"

#include <sys/mman.h>

#include <cstring>

#include "weft/train/checkpoint/piece_index.h"

namespace weft::detail {

void Snapshot::reserve(size_t bytes) {
  if (bytes <= capacity_) return;
  memory_.reset();
  capacity_ = 0;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(memory != MAP_FAILED,
        "the host has no room for the {} MiB copy of this rank's shards that a save needs; use more machines.",
        bytes >> 20);
  // With small pages, the first save would hold training up mostly for page faults.
  madvise(memory, bytes, MADV_HUGEPAGE);
  memory_.reset(static_cast<std::byte*>(memory), [bytes](std::byte* data) { munmap(data, bytes); });
  capacity_ = bytes;
}

size_t Snapshot::extra_bytes(const StateDict& state) const {
  size_t bytes = 0;
  int64_t turn = 0;
  for (const auto& [name, tensor] : state) {
    if (saves_part(tensor, turn++)) bytes += tensor.to_local().size() * size_of(tensor.dtype());
  }
  return bytes > capacity_ ? bytes - capacity_ : 0;
}

void Snapshot::take(const StateDict& state) {
  std::vector<TensorSpec> specs;
  std::vector<Tensor> parts;
  StringMap metadata;
  size_t data_bytes = 0;
  int64_t turn = 0;
  for (const auto& [name, tensor] : state) {
    if (!saves_part(tensor, turn++)) continue;
    const Region region = local_region(tensor);
    if (tensor.to_local().size() == 0 && product(tensor.shape()) > 0) continue;
    specs.push_back({name, shape_of(region), tensor.dtype()});
    parts.push_back(tensor.to_local());
    metadata.insert(PieceIndex::describe_piece(name, tensor.shape(), region));
    data_bytes += specs.back().bytes();
  }

  const std::string header = safetensors_header(specs, std::move(metadata));
  reserve(header.size() + data_bytes);
  std::memcpy(memory_.get(), header.data(), header.size());
  size_ = header.size();
  for (const Tensor& part : parts) {
    const size_t bytes = part.size() * size_of(part.dtype());
    part.device().download(memory_.get() + size_, part.data(), bytes);
    size_ += bytes;
  }
}

}  // namespace weft::detail
