#pragma once

// A double of the part of cuDNN's frontend that weft uses, after its headers and its manual. The real frontend is all
// headers, so this one is found in its place. See cudnn.cpp for what a graph accepts and computes.

#include <cuda_runtime_api.h>

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

enum cudnnStatus_t { CUDNN_STATUS_SUCCESS };
struct cudnnContext;
using cudnnHandle_t = cudnnContext*;

size_t cudnnGetVersion();
const char* cudnnGetErrorString(cudnnStatus_t status);
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle);
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle);
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream);

namespace cudnn_frontend {

enum class DataType_t { NOT_SET, FLOAT, BFLOAT16 };
enum class DiagonalAlignment_t { TOP_LEFT };
enum class HeurMode_t { A, FALLBACK };

struct error_t {
  std::string message;

  bool is_good() const { return message.empty(); }
  bool is_bad() const { return !is_good(); }
  std::string get_message() const { return message; }
};

namespace graph {

#define WEFT_SETTING(Type, name)   \
  Type name{};                     \
  auto& set_##name(Type value) {   \
    this->name = std::move(value); \
    return *this;                  \
  }

struct Tensor_attributes {
  WEFT_SETTING(std::string, name)
  WEFT_SETTING(int64_t, uid)
  WEFT_SETTING(std::vector<int64_t>, dim)
  WEFT_SETTING(std::vector<int64_t>, stride)
  WEFT_SETTING(DataType_t, data_type)
  WEFT_SETTING(bool, output)
};

struct SDPA_attributes {
  WEFT_SETTING(std::string, name)
  WEFT_SETTING(std::optional<float>, attn_scale)
  WEFT_SETTING(bool, generate_stats)
  WEFT_SETTING(bool, deterministic_algorithm)
  WEFT_SETTING(DiagonalAlignment_t, diagonal_alignment)
  WEFT_SETTING(std::optional<int>, diagonal_band_left_bound)
  WEFT_SETTING(std::optional<int>, diagonal_band_right_bound)
};

using SDPA_backward_attributes = SDPA_attributes;

class Graph {
 public:
  using Tensor = std::shared_ptr<Tensor_attributes>;
  using Addresses = std::unordered_map<int64_t, void*>;

  WEFT_SETTING(DataType_t, io_data_type)
  WEFT_SETTING(DataType_t, intermediate_data_type)
  WEFT_SETTING(DataType_t, compute_data_type)

  Tensor tensor(const Tensor_attributes& attributes);
  std::array<Tensor, 2> sdpa(Tensor q, Tensor k, Tensor v, SDPA_attributes attributes);
  std::array<Tensor, 3> sdpa_backward(Tensor q, Tensor k, Tensor v, Tensor o, Tensor d_o, Tensor stats,
                                      SDPA_backward_attributes attributes);
  error_t build(cudnnHandle_t handle, const std::vector<HeurMode_t>& modes);
  error_t get_workspace_size(int64_t& bytes) const;
  error_t execute(cudnnHandle_t handle, Addresses& addresses, void* workspace) const;

 private:
  Tensor add_result(const std::string& role);

  std::map<std::string, Tensor> roles_;
  std::vector<Tensor> results_;
  SDPA_attributes attributes_;
};

#undef WEFT_SETTING

}  // namespace graph
}  // namespace cudnn_frontend
