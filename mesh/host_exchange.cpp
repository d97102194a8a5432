#include "weft/mesh/host_exchange.h"

#include <algorithm>
#include <numeric>

#include "weft/mesh/collectives.h"

namespace weft::detail {
namespace {

/// Collectives have no type of one byte, so bytes travel as 32-bit words.
int64_t words_for(size_t bytes) { return ceil_div<int64_t>(bytes, 4); }

/// Device memory with room for `size` bytes, which begins with `bytes`.
Tensor upload_words(Device& device, size_t size, std::string_view bytes = {}) {
  Tensor words = Tensor::zeros(device, {words_for(size)}, DType::i32);
  if (!bytes.empty()) device.upload(words.data(), bytes.data(), bytes.size());
  return words;
}

std::string download_bytes(const Tensor& words, size_t size) {
  std::string bytes(size, '\0');
  if (size > 0) words.device().download(bytes.data(), words.data(), size);
  return bytes;
}

}  // namespace

std::vector<std::string> all_gather_bytes(const DeviceMesh& mesh, std::string_view own,
                                          const std::vector<size_t>& sizes, const std::string& label) {
  std::vector<int64_t> counts(sizes.size());
  std::ranges::transform(sizes, counts.begin(), words_for);
  const size_t total = 4 * std::reduce(counts.begin(), counts.end());
  const auto gather = [&](const void* input, void* output) {
    const Collective collective{
        .kind = Collective::Kind::all_gather, .transfers = {{input, output, DType::i32, counts}}, .label = label};
    mesh.communicator().wait(mesh.communicator().start(collective), mesh.deadline());
  };
  std::string joined(total, '\0');
  if (mesh.device().kind() == DeviceKind::cpu) {
    std::string padded(own);
    padded.resize(4 * words_for(own.size()));
    gather(padded.data(), joined.data());
  } else {
    const Tensor input = upload_words(mesh.device(), own.size(), own), output = upload_words(mesh.device(), total);
    gather(input.data(), output.data());
    joined = download_bytes(output, total);
  }

  std::vector<std::string> all;
  for (size_t rank = 0, offset = 0; rank < sizes.size(); offset += 4 * counts[rank++]) {
    all.push_back(joined.substr(offset, sizes[rank]));
  }
  return all;
}

std::vector<std::string> all_gather_text(const DeviceMesh& mesh, const std::string& text, const std::string& label) {
  return all_gather_bytes(mesh, text, all_gather_values(mesh, text.size(), label), label);
}

void gather_bytes(const DeviceMesh& mesh, const std::string& bytes,
                  const std::function<void(const std::string&)>& take) {
  const std::vector<size_t> sizes = all_gather_values(mesh, bytes.size(), "collecting results");
  if (mesh.rank() != 0) return send_to_first_rank(mesh, mesh.rank(), upload_words(mesh.device(), bytes.size(), bytes));
  take(bytes);
  for (int rank = 1; rank < mesh.size(); ++rank) {
    const Tensor words = upload_words(mesh.device(), sizes[rank]);
    send_to_first_rank(mesh, rank, words);
    take(download_bytes(words, sizes[rank]));
  }
}

void send_to_first_rank(const DeviceMesh& mesh, int holder, const Tensor& elements) {
  if (holder == 0) return;
  const bool sends = mesh.rank() == holder;
  const TensorTransfer transfer{sends ? elements : Tensor(), sends ? Tensor() : elements, {elements.size()}};
  emit_collective(mesh, sends ? Collective::Kind::send : Collective::Kind::receive, {&transfer, 1}, sends ? 0 : holder);
}

Poll::Poll(const DeviceMesh& mesh, std::string label)
    : mesh_(mesh),
      votes_(Tensor::zeros(mesh.device(), {1}, DType::f32)),
      sum_{.kind = Collective::Kind::all_reduce,
           .transfers = {{votes_.data(), votes_.data(), DType::f32, {1}}},
           .label = std::move(label)} {}

bool Poll::any(bool yes) {
  if (mesh_.size() == 1) return yes;
  float votes = yes ? 1 : 0;
  mesh_.device().upload(votes_.data(), &votes, sizeof votes);
  Communicator& ranks = mesh_.communicator();
  ranks.wait(ranks.start(sum_), mesh_.deadline());
  mesh_.device().download(&votes, votes_.data(), sizeof votes);
  return votes > 0;
}

}  // namespace weft::detail
