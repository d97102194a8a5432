// Plain attention over [B, H, S, D] tensors within the limits that cuDNN has on Ampere. As some of its releases have
// done, it takes each gradient to have the strides of its tensor, whatever it is told.

#include <cudnn_frontend.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "tests/cuda_host/kernels/faults.h"
#include "tests/cuda_host/streams.h"
#include "weft/runtime/dtype.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

size_t cudnnGetVersion() { return weft::cuda_host::has_fault("cudnn_old") ? 91000 : 91900; }
const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "success"; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

namespace cudnn_frontend::graph {
namespace {

constexpr int64_t kGraphWorkspace = 512;

/// A tensor's values, row by row, where a row is one (b, h, s).
struct Dense {
  Tensor_attributes tensor;
  void* memory = nullptr;
  std::vector<float> values;

  float* row(int64_t b, int64_t h, int64_t s) {
    return &values[((b * tensor.dim[1] + h) * tensor.dim[2] + s) * tensor.dim[3]];
  }

  /// Reads an input from memory, or writes an output there.
  void transfer() {
    const auto& dim = tensor.dim;
    for (int64_t r = 0; r < dim[0] * dim[1] * dim[2]; ++r) {
      const int64_t start = r / dim[2] / dim[1] * tensor.stride[0] + r / dim[2] % dim[1] * tensor.stride[1] +
                            r % dim[2] * tensor.stride[2];
      for (int64_t d = 0; d < dim[3]; ++d) {
        float& value = values[r * dim[3] + d];
        if (tensor.data_type == DataType_t::FLOAT) {
          float& stored = static_cast<float*>(memory)[start + d];
          tensor.output ? stored = value : value = stored;
        } else if (auto& stored = static_cast<weft::BFloat16*>(memory)[start + d]; tensor.output) {
          stored = weft::to_bfloat16(value);
        } else {
          value = to_float(stored);
        }
      }
    }
  }
};

/// One query, against the keys j with i - left bound < j <= i + right bound.
void attend(std::map<std::string, Dense>& tensors, const SDPA_attributes& options, int64_t b, int64_t h, int64_t i) {
  const auto& dim = tensors.at("Q").tensor.dim;
  const int64_t kv = h / (dim[1] / tensors.at("K").tensor.dim[1]);
  const int64_t keys = tensors.at("K").tensor.dim[2];
  const int64_t begin = std::max<int64_t>(i + 1 - options.diagonal_band_left_bound.value_or(dim[2]), 0);
  const int64_t end = std::min<int64_t>(i + 1 + options.diagonal_band_right_bound.value_or(keys), keys);
  const float scale = options.attn_scale.value_or(1);
  const auto dot = [&](const float* x, const float* y) { return std::inner_product(x, x + dim[3], y, 0.0F); };
  const auto add = [&](float* sum, float factor, const float* x) {
    std::transform(x, x + dim[3], sum, sum, [=](float term, float old) { return old + factor * term; });
  };
  const float* q = tensors.at("Q").row(b, h, i);
  float* out = tensors.at("O").row(b, h, i);
  float& statistic = *tensors.at("Stats").row(b, h, i);
  Dense& k = tensors.at("K");
  Dense& v = tensors.at("V");
  std::vector<float> scores(end);
  for (int64_t j = begin; j < end; ++j) scores[j] = scale * dot(q, k.row(b, kv, j));

  if (!tensors.contains("dO")) {
    const float largest = *std::max_element(scores.begin() + begin, scores.end());
    float total = 0;
    for (int64_t j = begin; j < end; ++j) total += std::exp(scores[j] - largest);
    statistic = largest + std::log(total);
    for (int64_t j = begin; j < end; ++j) add(out, std::exp(scores[j] - statistic), v.row(b, kv, j));
    return;
  }
  const float* grad_out = tensors.at("dO").row(b, h, i);
  float* grad_q = tensors.at("dQ").row(b, h, i);
  Dense& grad_k = tensors.at("head's dK");
  Dense& grad_v = tensors.at("head's dV");
  const float delta = dot(grad_out, out);
  for (int64_t j = begin; j < end; ++j) {
    const float p = std::exp(scores[j] - statistic);
    const float grad_score = scale * p * (dot(grad_out, v.row(b, kv, j)) - delta);
    add(grad_q, grad_score, k.row(b, kv, j));
    add(grad_k.row(b, kv, j), grad_score, q);
    add(grad_v.row(b, kv, j), p, grad_out);
  }
  if (i + 1 < dim[2]) return;
  // Each query head's share is rounded before those of a group are summed.
  for (const std::string role : {"dK", "dV"}) {
    float* const share = tensors.at("head's " + role).row(b, kv, 0);
    float* const total = tensors.at(role).row(b, kv, 0);
    for (int64_t j = 0; j < keys * dim[3]; ++j) total[j] += to_float(weft::to_bfloat16(std::exchange(share[j], 0)));
  }
}

}  // namespace

Graph::Tensor Graph::tensor(const Tensor_attributes& attributes) {
  return std::make_shared<Tensor_attributes>(attributes);
}

Graph::Tensor Graph::add_result(const std::string& role) { return roles_[role] = results_.emplace_back(tensor({})); }

std::array<Graph::Tensor, 2> Graph::sdpa(Tensor q, Tensor k, Tensor v, SDPA_attributes attributes) {
  roles_ = {{"Q", std::move(q)}, {"K", std::move(k)}, {"V", std::move(v)}};
  attributes_ = std::move(attributes);
  return {add_result("O"), attributes_.generate_stats ? add_result("Stats") : nullptr};
}

std::array<Graph::Tensor, 3> Graph::sdpa_backward(Tensor q, Tensor k, Tensor v, Tensor o, Tensor d_o, Tensor stats,
                                                  SDPA_backward_attributes attributes) {
  roles_ = {{"Q", std::move(q)}, {"K", std::move(k)},    {"V", std::move(v)},
            {"O", std::move(o)}, {"dO", std::move(d_o)}, {"Stats", std::move(stats)}};
  attributes_ = std::move(attributes);
  return {add_result("dQ"), add_result("dK"), add_result("dV")};
}

error_t Graph::build(cudnnHandle_t /*handle*/, const std::vector<HeurMode_t>& /*modes*/) {
  if (io_data_type != DataType_t::BFLOAT16 || intermediate_data_type != DataType_t::FLOAT ||
      compute_data_type != DataType_t::FLOAT || roles_.at("Stats")->data_type != DataType_t::FLOAT) {
    return {"the types are wrong"};
  }
  if (!std::ranges::all_of(results_, &Tensor_attributes::output)) return {"a result is virtual"};
  for (const auto& [role, tensor] : roles_) {
    if (tensor->dim.size() != 4 || tensor->stride.size() != 4 || tensor->stride[3] != 1) return {role + " is not BHSD"};
  }
  const auto& dim = roles_.at("Q")->dim;
  if (dim[1] % roles_.at("K")->dim[1] != 0 || dim[3] % 8 != 0) return {"no kernel for these heads"};
  if (roles_.contains("dO") && (dim[3] > 128 || dim[2] == 1)) return {"no backward kernel for this shape"};
  return {};
}

error_t Graph::get_workspace_size(int64_t& bytes) const {
  const auto& dim = roles_.at("Q")->dim;
  bytes = kGraphWorkspace +
          (attributes_.deterministic_algorithm ? 2 * dim[0] * dim[1] * dim[2] * roles_.at("K")->dim[2] : 0);
  return {};
}

error_t Graph::execute(cudnnHandle_t handle, Addresses& addresses, void* workspace) const {
  std::map<std::string, Dense> bound;
  for (const auto& [role, tensor] : roles_) {
    void* memory = addresses.contains(tensor->uid) ? addresses.at(tensor->uid) : nullptr;
    if (memory == nullptr || reinterpret_cast<uintptr_t>(memory) % 16 != 0) return {role + " is absent or unaligned"};
    bound[role] = {*tensor, memory};
  }
  const bool backward = bound.contains("dO");
  if (backward) {
    for (const std::string role : {"Q", "K", "V", "O"})
      bound.at("d" + role).tensor.stride = bound.at(role).tensor.stride;
  }
  // A planted fault: the scores are scaled a quarter too much.
  SDPA_attributes options = attributes_;
  if (weft::cuda_host::has_fault(backward ? "cudnn_backward" : "cudnn_forward")) *options.attn_scale *= 1.25F;
  int64_t bytes = 0;
  get_workspace_size(bytes);
  const cudaError_t status = weft::cuda_host::enqueue(handle->stream, [bound, backward, options, workspace, bytes] {
    std::fill_n(static_cast<std::byte*>(workspace), bytes, std::byte{0xff});
    auto tensors = bound;
    for (auto& [role, dense] : tensors) {
      dense.values.resize(std::reduce(dense.tensor.dim.begin(), dense.tensor.dim.end(), int64_t{1}, std::multiplies()));
      if (!dense.tensor.output) dense.transfer();
    }
    if (backward) {
      for (const std::string role : {"dK", "dV"}) (tensors["head's " + role] = tensors.at(role)).tensor.output = false;
    }
    const std::vector<int64_t> dim = tensors.at("Q").tensor.dim;
    for (int64_t r = 0; r < dim[0] * dim[1] * dim[2]; ++r) {
      attend(tensors, options, r / dim[2] / dim[1], r / dim[2] % dim[1], r % dim[2]);
    }
    for (auto& [role, dense] : tensors) {
      if (dense.tensor.output) dense.transfer();
    }
  });
  return {status == cudaSuccess ? "" : "the launch failed"};
}

}  // namespace cudnn_frontend::graph
