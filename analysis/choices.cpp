#include "weft/analysis/choices.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "weft/analysis/sketch.h"
#include "weft/mesh/host_exchange.h"
#include "weft/runtime/custom_kernel.h"

namespace weft::detail {
namespace {

/// Some rows of a matrix, copied to the host.
class HostRows {
 public:
  HostRows(Device& device, const View& source, Range rows)
      : bytes_(((rows.size() - 1) * source.stride + source.cols) * size_of(source.dtype)),
        view_{bytes_.data(), rows.size(), source.cols, source.stride, source.dtype} {
    device.download(bytes_.data(), source.row<std::byte>(rows.begin * size_of(source.dtype)), bytes_.size());
  }
  HostRows(const HostRows&) = delete;
  HostRows& operator=(const HostRows&) = delete;

  float number(int64_t row, int64_t col) const { return read_element(view_, row, col); }
  std::span<const int32_t> indices(int64_t row) const {
    return {view_.row<int32_t>(row), static_cast<size_t>(view_.cols)};
  }

 private:
  std::vector<std::byte> bytes_;
  View view_;
};

bool are_tied(const HostRows& scores, int64_t count, std::span<const int32_t> own, std::span<const int32_t> other,
              double tolerance) {
  float lowest = INFINITY, highest = -INFINITY;
  for (int64_t col = 0; col < count; ++col) {
    if (const float score = scores.number(0, col); std::isfinite(score)) {
      lowest = std::min(lowest, score);
      highest = std::max(highest, score);
    }
  }
  return std::ranges::equal(own, other, [&](int32_t a, int32_t b) {
    if (b < 0 || b >= count || std::ranges::count(other, b) > 1) return false;
    return a == b || std::abs(scores.number(0, a) - scores.number(0, b)) <= tolerance * (highest - lowest);
  });
}

}  // namespace

bool is_choice(const OpCall& op) {
  return (op.name() == "topk" || op.name() == "max" || op.name() == "argmax") && op.inputs().size() == 1 &&
         op.outputs().size() == 1 && op.outputs()[0].dtype() == DType::i32 && op.inputs()[0].dtype() != DType::i32;
}

void Choices::add(Device& device, size_t key, const View& indices, const Shape& shape,
                  const std::vector<Range>& ranges) {
  if (indices.size() == 0) return;
  std::vector<int32_t>& all = indices_[key];
  all.resize(product(shape), -1);
  const HostRows rows(device, indices, {0, indices.rows});
  for (int64_t row = 0; row < indices.rows; ++row) {
    std::ranges::copy(rows.indices(row), all.begin() + first_index(row, shape, ranges));
  }
}

Choices Choices::gathered(const DeviceMesh& mesh) const {
  struct Header {
    size_t key, count;
  };
  std::string own;
  for (const auto& [key, indices] : indices_) {
    const Header header{key, indices.size()};
    own.append(reinterpret_cast<const char*>(&header), sizeof header);
    own.append(reinterpret_cast<const char*>(indices.data()), indices.size() * sizeof(int32_t));
  }
  Choices all;
  gather_bytes(mesh, own, [&](const std::string& bytes) {
    for (size_t offset = 0; offset < bytes.size();) {
      const auto take = [&]<class T>(T value) {
        std::memcpy(&value, bytes.data() + std::exchange(offset, offset + sizeof value), sizeof value);
        return value;
      };
      const Header header = take(Header{});
      std::vector<int32_t>& indices = all.indices_[header.key];
      indices.resize(header.count, -1);
      for (int32_t& index : indices) index = std::max(index, take(int32_t{}));
    }
  });
  return all;
}

void Choices::settle_ties(Device& device, size_t key, const View& scores, const View& indices, double tolerance) const {
  const auto found = indices_.find(key);
  if (found == indices_.end()) return;
  const HostRows own(device, indices, {0, indices.rows});
  for (int64_t row = 0; row < indices.rows; ++row) {
    const auto other = std::span(found->second).subspan(row * indices.cols, indices.cols);
    if (std::ranges::equal(own.indices(row), other)) continue;
    if (are_tied(HostRows(device, scores, {row, row + 1}), scores.cols, own.indices(row), other, tolerance)) {
      device.upload(indices.row<int32_t>(row), other.data(), other.size_bytes());
    }
  }
}

}  // namespace weft::detail
