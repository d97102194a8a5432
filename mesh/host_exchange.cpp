#include "weft/mesh/host_exchange.h"

#include <numeric>

namespace weft {

std::string gather_words(const DeviceMesh& mesh, std::string own, const std::vector<int64_t>& words,
                         const std::string& label) {
  own.resize(4 * words[mesh.rank()]);
  std::string all(4 * std::reduce(words.begin(), words.end()), '\0');
  Device& device = mesh.device();
  const auto input = device.allocate(own.size()), output = device.allocate(all.size());
  device.upload(input.get(), own.data(), own.size());
  const Collective gather{.kind = Collective::Kind::all_gather,
                          .transfers = {{input.get(), output.get(), DType::i32, words}},
                          .label = label};
  mesh.communicator().wait(mesh.communicator().start(gather), mesh.deadline());
  device.download(all.data(), output.get(), all.size());
  return all;
}

std::vector<std::string> all_gather_text(const DeviceMesh& mesh, const std::string& text, const std::string& label) {
  const auto length = static_cast<int32_t>(text.size());
  std::vector<int64_t> counts(mesh.size(), 1);
  std::vector<int32_t> lengths(mesh.size());
  gather_words(mesh, {reinterpret_cast<const char*>(&length), sizeof length}, counts, label)
      .copy(reinterpret_cast<char*>(lengths.data()), lengths.size() * sizeof length);
  for (int rank = 0; rank < mesh.size(); ++rank) counts[rank] = ceil_div<int64_t>(lengths[rank], 4);

  const std::string all = gather_words(mesh, text, counts, label);
  std::vector<std::string> texts;
  for (int64_t rank = 0, offset = 0; rank < mesh.size(); offset += counts[rank++] * 4) {
    texts.push_back(all.substr(offset, lengths[rank]));
  }
  return texts;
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

}  // namespace weft
