// The Builder's layers and parameters. Weights are drawn at a scale that keeps activations near 1.

#include <cmath>

#include "tests/programs/builder.h"

namespace weft::programs {
namespace {

using Kind = DrawnModule::Kind;

/// Large, so that a row with little variance doesn't magnify rounding errors.
constexpr float kNormEpsilon = 0.25F;

/// For biases and gains, whose usual zeros and ones would hide mistakes.
Parameter random_vector(int64_t size, float mean) { return Parameter({size}, {.mean = mean, .deviation = 0.3F}); }

float deviation_for(int64_t fan_in) { return 0.9F / std::sqrt(static_cast<float>(fan_in)); }

/// Ties a layer's weight to the parameter called `name` if there is one, and otherwise lists it under that name.
void tie_or_list(Model& model, const std::string& name, Parameter& weight) {
  weight = model.parameters.try_emplace(name, weight).first->second;
}

}  // namespace

std::optional<DrawnModule> Builder::reuse(const DrawnModule& like) {
  std::vector<DrawnModule> fitting = modules;
  std::erase_if(fitting, [&](const DrawnModule& module) {
    return module.kind != like.kind || module.inputs != like.inputs || module.outputs != like.outputs ||
           (module.bias && !like.bias);
  });
  if (fitting.empty() || !random.chance(0.2)) return std::nullopt;
  return random.one_of(fitting);
}

std::string Builder::weight_for(const std::string& path, const Shape& shape) {
  std::vector<DrawnParameter> fitting = parameters;
  std::erase_if(fitting, [&](const DrawnParameter& parameter) { return parameter.shape != shape; });
  if (!fitting.empty() && random.chance(shape[0] == vocabulary ? 0.4 : 0.12)) return random.one_of(fitting).name;
  parameters.push_back({path + ".weight", shape});
  return parameters.back().name;
}

DrawnModule Builder::add_module(DrawnModule module, const std::string& text, std::function<void(Model&)> make) {
  const bool tied = !module.weight.empty() && module.weight != module.path + ".weight";
  program.construction.push_back({fmt::format("{} = {}{}{}", module.path, text, module.bias ? " with a bias" : "",
                                              tied ? ", tied to " + module.weight : ""),
                                  std::move(make)});
  if (module.bias) parameters.push_back({module.path + ".bias", module.outputs});
  modules.push_back(module);
  return module;
}

DrawnModule Builder::linear_layer(int64_t in, int64_t out, std::optional<ParallelStyle> usual_style, bool bias) {
  DrawnModule drawn{
      .kind = Kind::linear, .inputs = {in}, .outputs = {out}, .bias = bias, .usual_style = std::move(usual_style)};
  if (const auto earlier = reuse(drawn)) return *earlier;
  drawn.path = path_of(new_name("linear"));
  drawn.weight = weight_for(drawn.path, {out, in});
  drawn.bias = bias && random.chance(0.3);
  return add_module(drawn, fmt::format("Linear({}, {})", in, out), [=](Model& model) {
    auto& layer = model.add<Linear>(drawn.path, in, out, LinearOptions{drawn.bias, deviation_for(in)});
    tie_or_list(model, drawn.weight, layer.weight);
    if (drawn.bias) model.parameters[drawn.path + ".bias"] = layer.bias = random_vector(out, 0);
  });
}

DrawnModule Builder::embedding_layer(int64_t rows, int64_t width) {
  DrawnModule drawn{.kind = Kind::embedding, .inputs = {rows}, .outputs = {width}, .usual_style = RowwiseParallel{}};
  if (const auto earlier = reuse(drawn)) return *earlier;
  drawn.path = path_of(new_name("embedding"));
  drawn.weight = weight_for(drawn.path, {rows, width});
  const EmbeddingOptions options{.deviation = 0.6F, .padding_id = random.chance(0.2) ? 0 : -1};
  return add_module(drawn, fmt::format("Embedding({}, {}, padding_id {})", rows, width, options.padding_id),
                    [=](Model& model) {
                      tie_or_list(model, drawn.weight, model.add<Embedding>(drawn.path, rows, width, options).weight);
                    });
}

DrawnModule Builder::norm_layer(int64_t width) {
  const bool centred = random.chance(0.4);
  DrawnModule drawn{.kind = centred ? Kind::layer_norm : Kind::rms_norm,
                    .inputs = {width},
                    .outputs = {width},
                    .bias = centred && random.chance(0.7),
                    .usual_style = SequenceParallel{}};
  if (const auto earlier = reuse(drawn)) return *earlier;
  drawn.path = path_of(new_name("norm"));
  drawn.weight = weight_for(drawn.path, {width});
  return add_module(drawn, fmt::format("{}({})", centred ? "LayerNorm" : "RmsNorm", width), [=](Model& model) {
    const auto set_weight = [&](Parameter& weight) {
      weight = random_vector(width, 0.8F);
      tie_or_list(model, drawn.weight, weight);
    };
    if (!centred) return set_weight(model.add<RmsNorm>(drawn.path, width, kNormEpsilon).weight);
    auto& layer = model.add<LayerNorm>(drawn.path, width, LayerNormOptions{kNormEpsilon, drawn.bias});
    set_weight(layer.weight);
    if (drawn.bias) model.parameters[drawn.path + ".bias"] = layer.bias = random_vector(width, 0);
  });
}

DrawnModule Builder::dropout_layer() {
  DrawnModule drawn{.kind = Kind::dropout};
  if (const auto earlier = reuse(drawn)) return *earlier;
  drawn.path = path_of(new_name("dropout"));
  return add_module(drawn, "Dropout(0.25)", [=](Model& model) { model.add<Dropout>(drawn.path, 0.25F); });
}

DrawnModule Builder::experts_layer(int64_t experts, int64_t features) {
  DrawnModule drawn{.kind = Kind::experts, .inputs = {features, experts}, .outputs = {features}};
  if (const auto earlier = reuse(drawn)) return *earlier;
  drawn.path = path_of(new_name("experts"));
  drawn.usual_style = random.chance(0.5) ? ParallelStyle(ExpertParallel{}) : ExpertTensorParallel{};
  const int64_t width = random.one_of({1, 5, 8});
  for (const char* name : {".gate_proj", ".up_proj"})
    parameters.push_back({drawn.path + name, {experts, width, features}});
  parameters.push_back({drawn.path + ".down_proj", {experts, features, width}});
  return add_module(drawn, fmt::format("Experts({}, {}, {})", experts, features, width), [=](Model& model) {
    const auto& layer =
        model.add<Experts>(drawn.path, experts, features, width, deviation_for(std::max(features, width)));
    for (const auto& [name, parameter] : layer.named_parameters())
      model.parameters[drawn.path + '.' + name] = parameter;
  });
}

Value Builder::call_layer(const DrawnModule& layer, Value x) {
  if (layer.kind == Kind::embedding && x.ndim > 1) given_stacked_ids.insert(layer.path);
  Value output = x;
  if (layer.kind == Kind::linear) output.width = layer.outputs[0];
  if (layer.kind == Kind::embedding) output = {.width = layer.outputs[0], .ndim = x.ndim + 1};
  return call(layer.path + "($0)", {x}, output, [kind = layer.kind, path = layer.path](const Arguments& in) {
    switch (kind) {
      case Kind::linear: return in.model.at<Linear>(path)(in[0]);
      case Kind::embedding: return in.model.at<Embedding>(path)(in[0]);
      case Kind::rms_norm: return in.model.at<RmsNorm>(path)(in[0]);
      case Kind::layer_norm: return in.model.at<LayerNorm>(path)(in[0]);
      default: return in.model.at<Dropout>(path)(in[0]);
    }
  });
}

Value Builder::parameter(const Shape& shape) {
  std::vector<DrawnParameter> fitting = parameters;
  std::erase_if(fitting, [&](const DrawnParameter& other) { return other.shape != shape; });
  std::string name;
  if (!fitting.empty() && random.chance(0.3)) {
    name = random.one_of(fitting).name;
  } else {
    name = path_of(new_name("parameter"));
    if (random.chance(0.2)) {
      add_module({.kind = Kind::holder, .path = name}, "Block",
                 [name](Model& model) { model.add<Block>(name, model, 0); });
      name += ".weight";
    }
    const Init init = shape.size() < 2 ? Init{0.5F, 0.3F} : Init{0, deviation_for(std::max(shape[0], shape[1]))};
    parameters.push_back({name, shape});
    program.construction.push_back({fmt::format("{} = Parameter({})", name, shape),
                                    [=](Model& model) { model.add_parameter(name, Parameter(shape, init)); }});
  }
  return call(name + ".value()", {},
              {.width = shape.empty() ? 1 : shape.back(), .ndim = static_cast<int>(shape.size())},
              [name](const Arguments& in) { return in.model.parameters.at(name).value(); });
}

}  // namespace weft::programs
