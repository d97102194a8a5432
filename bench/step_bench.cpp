// The time of a Llama's training step (forward, backward, clipping and AdamW) on random tokens, the share of it spent
// in communication, its memory, and how it scales with the dp axis. Also the GEMM rate that bounds it.

#include <algorithm>
#include <atomic>
#include <fstream>
#include <numeric>

#include "mesh_benchmark.h"
#include "slow_link.h"
#include "weft/models/hugging_face.h"
#include "weft/weft.h"

namespace weft::bench {
namespace {

using Clock = std::chrono::steady_clock;

/// In MiB. getrusage would count what the parent held before it started this program.
double peak_resident_memory() {
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  status >> kib;
  return kib / 1024;
}

struct Settings {
  std::string model = "small", dtype = "bf16", gemm_dtype = "none";
  int64_t batch = 8, seq = 256, micro_batch = 0, warmup = 2, steps = 10;
  bool keep_gathered = false, scaling = false, slow_link = false, no_async_tp = false;

  LlamaConfig config;
  double idle_memory = peak_resident_memory();
  std::atomic<int> ranks_in_process = 0;
  mutable StartTimes start_times;

  DType compute_type() const { return dtype == "f32" ? DType::f32 : DType::bf16; }
  GemmDType gemm_type() const {
    for (const GemmDType type : {GemmDType::none, GemmDType::int8, GemmDType::fp8}) {
      if (gemm_dtype == name_of(type)) return type;
    }
    fail("--gemm-dtype is none, int8 or fp8, not \"{}\".", gemm_dtype);
  }
};

/// Adds up the time that a rank's own thread spends starting collectives and waiting for them.
struct CommunicationClock final : InstructionObserver {
  void begin(const Instruction& /*instruction*/) override { began = Clock::now(); }
  void end(const Instruction& instruction) noexcept override {
    if (instruction.asynchronous()) total += Clock::now() - began;
  }

  Clock::time_point began;
  std::chrono::duration<double> total{};
};

double total_over(const DeviceMesh& mesh, double value) {
  const std::vector<float> values = gather(mesh, value);
  return std::reduce(values.begin(), values.end(), 0.0);
}

Measurement measure_step(const DeviceMesh& mesh, const Settings& settings, int64_t sequences, int64_t steps) {
  Llama model(settings.config);
  set_gemm_dtype(model.layers, settings.gemm_type());
  parallelize_llama(model, mesh, {.reshard_after_forward = !settings.keep_gathered});
  const auto loss = [&](const Batch& batch) { return model.loss(batch.tokens, batch.targets); };
  Trainer trainer(model, mesh, AdamW{.lr = 3e-4}, loss,
                  {.dtype = settings.compute_type(),
                   .micro_batch = settings.micro_batch,
                   .async_tp = settings.no_async_tp ? AsyncTp::never : AsyncTp::automatic});
  const Batch batch = random_batch(data_mesh(mesh), sequences, settings.seq, settings.config.vocab_size);
  const auto step = [&] { check(trainer.step(batch).updated, "a step had no finite gradient, so it skipped work."); };
  for (int64_t i = 0; i < settings.warmup; ++i) step();

  const bool cpu = mesh.device().kind() == DeviceKind::cpu;
  const auto communication = std::make_shared<CommunicationClock>();
  if (cpu) mesh.device().observe(communication);
  std::vector<double> times(steps);
  const double elapsed = time_together(mesh, [&] {
    for (double& time : times) {
      const Clock::time_point start = Clock::now();
      step();
      time = std::chrono::duration<double>(Clock::now() - start).count();
    }
  });
  std::ranges::sort(times);
  const double seconds = std::midpoint(times[(steps - 1) / 2], times[steps / 2]);

  Measurement result{seconds, {{"tokens/s", sequences * settings.seq / seconds}}};
  // A GPU waits for collectives on its own streams, where the host's clock doesn't see it.
  if (cpu)
    result.counters["communication_%"] = 100 * total_over(mesh, communication->total.count()) / mesh.size() / elapsed;
  // A peak can't be reset, so it is only this case's when there is no other.
  if (!settings.scaling) {
    const double resident = (peak_resident_memory() - settings.idle_memory) / settings.ranks_in_process;
    result.counters["peak_MiB"] = total_over(mesh, cpu ? resident : mesh.device().peak_bytes() / 1048576.0);
  }
  return result;
}

/// A mesh on the same device as `mesh`, over another communicator.
DeviceMesh rebuilt(const DeviceMesh& mesh, const MeshShape& shape, std::unique_ptr<Communicator> world) {
  return {shape,
          {.device = mesh.device().shared_from_this(),
           .kernels = {std::shared_ptr<void>(), &mesh.kernels()},
           .world = std::move(world),
           .timeout = mesh.deadline() - Clock::now()}};
}

/// Runs the step on the ranks whose dp coordinate is below `dp`, while the rest sit out.
Measurement measure_on_part(const DeviceMesh& whole, int dp, const Settings& settings, int64_t sequences,
                            int64_t steps) {
  const bool takes_part = whole["dp"].rank() < dp;
  auto part = whole.communicator().split(takes_part, whole.rank(), whole.deadline());
  if (!takes_part) return {};
  MeshShape shape = whole.shape();
  std::ranges::find(shape, "dp", &MeshAxis::name)->size = dp;
  return measure_step(rebuilt(whole, shape, std::move(part)), settings, sequences, steps);
}

/// Times the step over shared memory, then over a link that is busy for half that time, and reports the share of the
/// link's time that the step didn't grow by.
Measurement measure_overlap(const DeviceMesh& mesh, const Settings& settings, int64_t steps) {
  auto owner = std::make_unique<SlowLink>(mesh.communicator(), settings.start_times);
  SlowLink& link = *owner;
  const DeviceMesh slowed = rebuilt(mesh, mesh.shape(), std::move(owner));
  measure_step(slowed, settings, settings.batch, 1);
  const double bytes = link.bytes_carried / static_cast<double>(settings.warmup + 1);

  const double fast = total_over(mesh, measure_step(mesh, settings, settings.batch, steps).seconds) / mesh.size();
  check(settings.ranks_in_process == mesh.size() && bytes > 0, "--slow-link needs two or more ranks, as threads.");
  link.seconds_per_byte = fast / 2 / bytes;
  const double slow = measure_step(slowed, settings, settings.batch, steps).seconds;
  return {slow,
          {{"no_delay_ms", 1e3 * fast}, {"link_ms", 500 * fast}, {"hidden_%", 100 * (1 - (slow - fast) / (fast / 2))}}};
}

/// Strong scaling keeps the global batch as dp grows, and weak scaling each rank's. Efficiency is relative to dp=1.
void add_scaling_cases(std::vector<Case>& cases, const DeviceMesh& mesh, const Settings& settings, bool weak) {
  const int full = mesh["dp"].size();
  const auto rate_alone = std::make_shared<double>(0);
  for (int dp = 1; dp <= full; ++dp) {
    if (full % dp != 0) continue;
    const int64_t sequences = weak ? settings.batch / full * dp : settings.batch;
    const auto run = [=, &settings](int64_t steps) {
      Measurement result = measure_on_part(mesh, dp, settings, sequences, steps);
      const double rate = result.counters["tokens/s"];
      if (dp == 1) *rate_alone = rate;
      if (*rate_alone > 0) result.counters["efficiency_%"] = 100 * rate / dp / *rate_alone;
      return result;
    };
    cases.push_back({fmt::format("{}/dp={}/batch={}", weak ? "weak" : "strong", dp, sequences), run, settings.steps});
  }
}

/// All ranks multiply square matrices at once.
Measurement measure_gemm(const DeviceMesh& mesh, DType dtype, int64_t size, int64_t iterations) {
  const auto random_matrix = [&](uint64_t seed) {
    const Tensor values = Tensor::empty(mesh.device(), {size, size}, DType::f32);
    Tensor matrix = Tensor::empty(mesh.device(), {size, size}, dtype);
    mesh.kernels().random_normal({.out = values.view()}, {.seed = seed, .total_cols = size});
    mesh.kernels().map(formulas::Identity{}, std::array{values.view(), matrix.view()});
    return matrix;
  };
  const Tensor a = random_matrix(1), b = random_matrix(2), product = random_matrix(3);
  const auto repeat = [&](int64_t times) {
    while (times-- > 0)
      mesh.kernels().gemm({.a = a.view(), .b = b.view(), .out = product.view()}, {.transpose_b = true});
  };
  repeat(1);
  const double seconds = time_together(mesh, [&] { repeat(iterations); }) / iterations;
  return {seconds, {{"GFLOP/s", 2e-9 * size * size * size * mesh.size() / seconds}}};
}

std::vector<Case> list_cases(const DeviceMesh& mesh, Settings& settings, bool gemm) {
  ++settings.ranks_in_process;
  std::vector<Case> cases;
  if (gemm) {
    const int64_t least = mesh.device().kind() == DeviceKind::cpu ? 512 : 2048;
    for (const int64_t size : {least, 2 * least, 4 * least}) {
      cases.push_back({fmt::format("gemm/{}", size), [=, &settings](int64_t iterations) {
                         return measure_gemm(mesh, settings.compute_type(), size, iterations);
                       }});
    }
  } else if (settings.slow_link) {
    cases.push_back(
        {"overlap", [=, &settings](int64_t steps) { return measure_overlap(mesh, settings, steps); }, settings.steps});
  } else if (settings.scaling) {
    check(mesh.has_axis("dp"), "--scaling needs a mesh with a dp axis.");
    check(settings.batch % data_mesh(mesh).size() == 0,
          "--scaling needs a --batch that the data-parallel ranks divide.");
    for (const bool weak : {false, true}) add_scaling_cases(cases, mesh, settings, weak);
  } else {
    const auto run = [=, &settings](int64_t steps) { return measure_step(mesh, settings, settings.batch, steps); };
    cases.push_back({"step", run, settings.steps});
  }
  return cases;
}

std::map<std::string, std::string> read_model(Settings& settings) {
  check(settings.dtype == "f32" || settings.dtype == "bf16", "--dtype is f32 or bf16, not \"{}\".", settings.dtype);
  const LlamaConfig& c = settings.config = open_llama(settings.model).config;
  return {{"work", fmt::format("{}, {} x {} tokens, {}", settings.model, settings.batch, settings.seq,
                               settings.gemm_type() == GemmDType::none ? settings.dtype : settings.gemm_dtype)},
          {"flops_per_token", fmt::format("{}", c.flops_per_token(settings.seq))},
          {"shape", fmt::format("vocabulary={} width={} mlp={} layers={} heads={} kv_heads={}", c.vocab_size,
                                c.hidden_size, c.intermediate_size, c.layers, c.heads, c.kv_heads)}};
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  using namespace weft::bench;
  Settings settings;
  bool gemm = false;
  return run_suite(argc, argv,
                   {.description = "Times the training step of a Llama on a mesh. The time is the median step's.",
                    .options = {{"--model", &settings.model, "A preset, a config.json or a folder; weights are fresh"},
                                {"--dtype", &settings.dtype, "f32 or bf16"},
                                {"--gemm-dtype", &settings.gemm_dtype, "none, or int8 or fp8 for the blocks' products"},
                                {"--batch", &settings.batch, "Sequences in the global batch"},
                                {"--seq", &settings.seq, "Tokens in a sequence"},
                                {"--micro-batch", &settings.micro_batch, "Sequences that a rank takes at a time"},
                                {"--warmup", &settings.warmup, "Steps that are not timed"},
                                {"--steps", &settings.steps, "Steps that are"},
                                {"--keep-gathered", &settings.keep_gathered, "No resharding after forward"},
                                {"--scaling", &settings.scaling, "Strong and weak scaling, up to the mesh's dp"},
                                {"--no-async-tp", &settings.no_async_tp, "Leave tp's collectives whole"},
                                {"--slow-link", &settings.slow_link, "How much of a slow link's time is hidden"},
                                {"--gemm", &gemm, "The mesh's GEMM rate instead"}},
                    .cases = [&](const weft::DeviceMesh& mesh) { return list_cases(mesh, settings, gemm); },
                    .context = [&] { return read_model(settings); }});
}
