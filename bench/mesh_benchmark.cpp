#include "mesh_benchmark.h"

#include <benchmark/benchmark.h>

#include <CLI/CLI.hpp>

#include "weft/mesh/collectives.h"
#include "weft/runtime/error.h"

namespace weft::bench {
namespace {

struct Order {
  static constexpr int64_t kStop = -1;

  int64_t index = kStop;
  int64_t iterations = 0;
};

/// Returns rank 0's order on every rank.
Order share(const DeviceMesh& mesh, Order order) {
  const Tensor words = Tensor::empty(mesh.device(), {sizeof order / 4}, DType::i32);
  mesh.device().upload(words.data(), &order, sizeof order);
  emit_collective(mesh, Collective::Kind::broadcast, std::array{TensorTransfer{words, words, {words.size()}}});
  mesh.device().download(&order, words.data(), sizeof order);
  return order;
}

void lead(const DeviceMesh& mesh, const std::vector<Case>& cases) {
  for (int64_t index = 0; index < std::ssize(cases); ++index) {
    const auto body = [&, index](benchmark::State& state) {
      const Order order = share(mesh, {index, state.max_iterations});
      const Measurement measurement = cases[index].run(order.iterations);
      while (state.KeepRunningBatch(order.iterations)) state.SetIterationTime(measurement.seconds * order.iterations);
      state.counters.insert(measurement.counters.begin(), measurement.counters.end());
    };
    auto* registered = benchmark::RegisterBenchmark(cases[index].name.c_str(), body);
    registered->UseManualTime()->Unit(benchmark::kMillisecond);
    if (cases[index].iterations > 0) registered->Iterations(cases[index].iterations);
  }
  const size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::ClearRegisteredBenchmarks();
  check(matched > 0, "no benchmark ran; --benchmark_list_tests lists them.");
  share(mesh, {});
}

void follow(const DeviceMesh& mesh, const std::vector<Case>& cases) {
  for (Order order; (order = share(mesh, {})).index != Order::kStop;) cases.at(order.index).run(order.iterations);
}

void add_option(CLI::App& app, const Option& option) {
  if (bool* const* flag = std::get_if<bool*>(&option.value)) {
    app.add_flag(option.name, **flag, option.help);
  } else if (int64_t* const* number = std::get_if<int64_t*>(&option.value)) {
    app.add_option(option.name, **number, option.help)->check(CLI::PositiveNumber);
  } else {
    app.add_option(option.name, *std::get<std::string*>(option.value), option.help);
  }
}

}  // namespace

int run_suite(int argc, char** argv, const Suite& suite) try {
  const std::map<std::string, DeviceKind> devices{{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}};
  const std::map<std::string, LinearKernels> linears{
      {"auto", LinearKernels::automatic}, {"custom", LinearKernels::custom}, {"cublas", LinearKernels::cublas}};
  std::string mesh = suite.mesh, device, linear = "auto";
  LaunchOptions options;
  double timeout = options.timeout.count();

  CLI::App app(suite.description);
  app.option_defaults()->always_capture_default();
  app.add_option("--mesh", mesh, "Its ranks are threads, or the processes of a launcher");
  app.add_option("--device", device, "By default CUDA where there is a GPU")->check(CLI::IsMember(devices));
  app.add_option("--threads", options.kernels.threads, "CPU threads for each rank; 0 shares out the cores");
  app.add_option("--linear", linear, "On CUDA, whose GEMM runs")->check(CLI::IsMember(linears));
  app.add_flag("--deterministic", options.kernels.deterministic, "On CUDA, the same bits from every run");
  app.add_flag("!--no-cudnn", options.kernels.cudnn, "On CUDA, our own attention rather than cuDNN's");
  app.add_option("--timeout", timeout, "Seconds that a rank waits for the others");
  for (const Option& option : suite.options) add_option(app, option);
  app.footer("Google Benchmark's options apply too: --benchmark_filter=REGEX, --benchmark_out=FILE for JSON, ...");
  app.allow_extras();
  CLI11_PARSE(app, argc, argv);

  std::vector<std::string> rest = app.remaining();
  rest.insert(rest.begin(), {argv[0], "--benchmark_counters_tabular=true"});
  std::vector<char*> pointers(rest.size());
  std::ranges::transform(rest, pointers.begin(), [](std::string& argument) { return argument.data(); });
  int count = static_cast<int>(pointers.size());
  benchmark::Initialize(&count, pointers.data());
  if (benchmark::ReportUnrecognizedArguments(count, pointers.data())) return 2;
  benchmark::AddCustomContext("mesh", mesh);
  if (suite.context) {
    for (const auto& [name, value] : suite.context()) benchmark::AddCustomContext(name, value);
  }

  if (!device.empty()) options.device = devices.at(device);
  options.kernels.linear = linears.at(linear);
  options.timeout = std::chrono::duration<double>(timeout);
  launch(parse_mesh_shape(mesh), options, [&](const DeviceMesh& whole) {
    const std::vector<Case> cases = suite.cases(whole);
    whole.rank() == 0 ? lead(whole, cases) : follow(whole, cases);
  });
  benchmark::Shutdown();
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}

std::vector<float> gather(const DeviceMesh& mesh, double value) {
  const Tensor own = Tensor::from_values(mesh.device(), {1}, std::array{static_cast<float>(value)});
  const Tensor all = Tensor::empty(mesh.device(), {mesh.size()}, DType::f32);
  emit_collective(mesh, Collective::Kind::all_gather,
                  std::array{TensorTransfer{own, all, std::vector<int64_t>(mesh.size(), 1)}});
  return all.values();
}

double time_together(const DeviceMesh& mesh, const std::function<void()>& work) {
  gather(mesh, 0);
  const auto start = std::chrono::steady_clock::now();
  work();
  mesh.device().synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return std::ranges::max(gather(mesh, elapsed.count()));
}

Batch random_batch(const DeviceMesh& data, int64_t batch, int64_t seq, int64_t vocabulary) {
  check(batch % data.size() == 0, "--batch {} must be a multiple of the {} data-parallel ranks.", batch, data.size());
  const int64_t rows = batch / data.size();
  std::vector<int32_t> ids(rows * seq + 1);
  uint64_t state = data.rank();
  for (int32_t& id : ids) id = ((state = state * 6364136223846793005U + 1442695040888963407U) >> 33) % vocabulary;
  return local_batch(data, rows, seq, std::span(ids).first(rows * seq), std::span(ids).subspan(1));
}

}  // namespace weft::bench
