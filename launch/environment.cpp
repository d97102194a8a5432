#include "weft/launch/environment.h"

#include <charconv>
#include <sstream>

#include "weft/launch/store/store.h"

namespace weft::detail::process {
namespace {

constexpr int kMaxRanks = 1 << 20;

struct LauncherVariables {
  const char* launcher;
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
  const char* job;
};

/// Innermost first: torchrun or mpirun may run inside a Slurm step. A batch script has SLURM_PROCID, but no step.
constexpr LauncherVariables kLaunchers[] = {
    {"the launcher", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ""},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", ""}};

std::string trimmed(std::string_view text, std::string_view padding = " \t\r\n") {
  const size_t first = text.find_first_not_of(padding);
  return first == text.npos ? "" : std::string(text.substr(first, text.find_last_not_of(padding) + 1 - first));
}

struct VariableReader {
  const Variables& variables;

  std::string text(const char* name) const {
    const char* value = variables(name);
    return value == nullptr ? "" : trimmed(value);
  }
  bool has(const char* name) const { return !text(name).empty(); }

  std::optional<int> number(const char* name, int least, int most) const {
    const std::string digits = text(name);
    if (digits.empty()) return std::nullopt;
    int value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    check(error == std::errc() && *end == '\0' && value >= least && value <= most,
          "{} is \"{}\", but must be a whole number from {} to {}.", name, digits, least, most);
    return value;
  }
};

/// "gpu[07-09,12]-ib,cpu1" begins with "gpu07-ib".
std::string first_slurm_host(std::string_view hosts) {
  std::string host;
  bool in_brackets = false, skipping = false;
  for (const char c : hosts) {
    if (c == '[' || c == ']') {
      in_brackets = c == '[';
      skipping = false;
    } else if (in_brackets && (c == '-' || c == ',')) {
      skipping = true;
    } else if (c == ',') {
      break;
    } else if (!skipping) {
      host += c;
    }
  }
  return host;
}

const LauncherVariables* find_launcher(const VariableReader& read) {
  for (const LauncherVariables& names : kLaunchers) {
    // srun --mpi=pmi2 sets MPICH's variables too, but not its local ones.
    const bool set_by_srun = names.launcher == std::string_view("mpiexec") && !read.has(names.local_size) &&
                             read.has("SLURM_STEP_NUM_TASKS");
    if (read.has(names.rank) && read.has(names.world_size) && !set_by_srun) return &names;
  }
  return nullptr;
}

/// `srun -n 4 --pty bash` announces four tasks, but only the first lives on, as the user's shell. Steps that are
/// started from that shell inherit SLURM_PTY_PORT, so it alone proves nothing. Slurm makes a step's first task the
/// leader of its process group, whereas an interactive shell gives each command a new group.
bool is_typed_in_slurm_shell(const VariableReader& read) {
  return read.has("SLURM_PTY_PORT") && read.text("SLURM_PROCID") == "0" &&
         read.text("SLURM_TASK_PID") != std::to_string(getpgrp());
}

}  // namespace

bool launcher_kills_at_once(const Variables& variables) {
  const LauncherVariables* names = find_launcher({variables});
  return names != nullptr && names->launcher == std::string_view("mpirun");
}

std::optional<Assignment> read_assignment(const Variables& variables) {
  const VariableReader read{variables};
  const LauncherVariables* names = find_launcher(read);
  if (names == nullptr) return std::nullopt;

  Assignment result{.launcher = names->launcher};
  result.world_size = *read.number(names->world_size, 1, kMaxRanks);
  result.rank = *read.number(names->rank, 0, result.world_size - 1);
  // One task is how a launcher gives a shell or a whole host to a program, which then runs its ranks as threads.
  if (result.world_size == 1) return std::nullopt;
  result.variables = {names->rank, names->world_size};
  result.local_rank = read.number(names->local_rank, 0, kMaxRanks);
  result.one_host = result.world_size == read.number(names->local_size, 1, kMaxRanks).value_or(1);
  result.attempt = read.number("TORCHELASTIC_RESTART_COUNT", 0, INT32_MAX).value_or(0);
  result.master_host = read.text("MASTER_ADDR");
  result.master_port = read.number("MASTER_PORT", 1, 65535).value_or(0);
  result.launcher_has_store = names == kLaunchers && read.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  result.rendezvous_folder = read.text("WEFT_RENDEZVOUS_DIR");
  // PyTorch's name for it, so that a cluster's scripts work for both.
  std::istringstream interfaces(read.text("GLOO_SOCKET_IFNAME"));
  for (std::string name; getline(interfaces, name, ',');) {
    if (!trimmed(name).empty()) result.interfaces.push_back(trimmed(name));
  }
  std::string id = read.text(names->job);

  if (result.launcher == "srun") {
    if (is_typed_in_slurm_shell(read)) return std::nullopt;
    result.one_host = read.text("SLURM_STEP_NUM_NODES") == "1";
    if (result.master_host.empty()) result.master_host = first_slurm_host(read.text("SLURM_STEP_NODELIST"));
    id = fmt::format("{}.{}", read.text("SLURM_JOB_ID"), read.text("SLURM_STEP_ID"));
  }
  if (id.empty() && result.master_port == 0) result.master_port = kDefaultMasterPort;
  result.job = job_name(id, result.world_size);

  if (result.one_host) return result;
  result.store_spans_hosts = !result.launcher_has_store && result.rendezvous_folder.empty() &&
                             (result.launcher == "srun" || read.has(names->local_size));
  check(!result.master_host.empty() || !result.rendezvous_folder.empty(),
        "{} started {} ranks but did not say where they meet. Set MASTER_ADDR to the address of rank 0's host (with "
        "Open MPI: -x MASTER_ADDR=...), or WEFT_RENDEZVOUS_DIR to a folder that all hosts share.",
        result.launcher, result.world_size);
  if (result.master_port == 0) {
    // Jobs that share a host get different ports, below the range that Linux gives to outgoing connections.
    result.master_port = 20000 + std::hash<std::string>()(id) % 9000;
  }
  return result;
}

Address Assignment::store_address() const {
  if (master_port == 0) return Address::named(fmt::format("weft-{}-{}", getuid(), job_digest(job)));
  return master_address(store_spans_hosts ? reachable_host(master_host) : master_host, master_port, one_host);
}

std::string job_name(const std::string& id, int world_size) {
  return fmt::format("{}, {} ranks", id.empty() ? "no id" : trimmed(id), world_size);
}

Address master_address(std::string_view host, int port, bool one_host) {
  const std::string name = trimmed(host, " \t\r\n[]");
  if (one_host && name != "::1") return Address::loopback(port);
  const auto address = Address::resolve(name, port);
  check(address.has_value(), "the master address \"{}\" doesn't resolve on {}; give the first host's numeric address.",
        name, host_name());
  return *address;
}

std::string reachable_host(const std::string& host) {
  const auto address = Address::resolve(host);
  if (!address || !address->is_on_this_host_only() || address->host() == host || host.starts_with("localhost"))
    return host;
  const std::vector<Address> outward = Address::outward();
  if (outward.size() == 1) return outward[0].host();
  std::string choices;
  for (const Address& choice : outward) choices += (choices.empty() ? " (" : " or ") + choice.host();
  fail(
      "on {}, the master address \"{}\" is {}, which other hosts can't reach. Set MASTER_ADDR or --master-addr to the "
      "numeric address that they can{}.",
      host_name(), host, address->host(), choices.empty() ? "" : choices + ")");
}

}  // namespace weft::detail::process
