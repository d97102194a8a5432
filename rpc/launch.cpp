#include "weft/rpc/launch.h"

#include "weft/launch/process_group.h"
#include "weft/launch/rank_context.h"
#include "weft/mesh/agreement.h"
#include "weft/mesh/host_exchange.h"
#include "weft/mesh/tcp/connect_peers.h"
#include "weft/rpc/agent.h"
#include "weft/rpc/pass.h"
#include "weft/rpc/remote_module.h"

namespace weft::rpc {

using namespace detail;

namespace {

using weft::detail::RankContext;

const MeshShape kOneWorker{{"worker", 1}};

std::vector<WorkerInfo> workers_of(const std::vector<Role>& roles) {
  check(!roles.empty(), "rpc::launch: it needs at least one role.");
  std::vector<WorkerInfo> workers;
  for (const Role& role : roles) {
    check(std::ranges::count(roles, role.name, &Role::name) == 1, "rpc::launch: two roles are named \"{}\".",
          role.name);
    const int count = role.count.value_or(1);
    check(count > 0 && count <= kMaxMeshRanks, "rpc::launch: the role \"{}\" can't have {} workers.", role.name, count);
    check(!role.cpu || role.mesh.empty(), "rpc::launch: the role \"{}\" has a mesh, so it must use the job's device.",
          role.name);
    for (int index = 0; index < count; ++index) {
      workers.push_back({role.count ? role.name + std::to_string(index) : role.name, role.name, index});
    }
  }
  return workers;
}

/// What all the workers must agree on, a line each.
std::string describe_job(const std::vector<Role>& roles, const Options& options) {
  std::string text;
  for (const Role& role : roles) {
    text += fmt::format("{} {} {}\n", role.name, role.count.value_or(0), to_string(role.mesh));
  }
  return text +
         fmt::format("max_message_bytes {}\ntimeout {}\n", options.max_message_bytes, options.launch.timeout.count());
}

/// A whole mesh of its own, and not a slice of `world`: a slice's tensors would involve all the ranks of the world.
DeviceMesh mesh_within(const DeviceMesh& world, const MeshShape& shape, std::unique_ptr<Communicator> ranks,
                       Seconds timeout) {
  const std::shared_ptr<Kernels> kernels(std::make_shared<DeviceMesh>(world), &world.kernels());
  return {shape, {world.device().shared_from_this(), kernels, std::move(ranks), timeout}};
}

DeviceMesh mesh_on_cpu(const KernelOptions& kernels, Seconds timeout) {
  const std::shared_ptr<Device> device = make_cpu_device();
  return {kOneWorker, {device, make_kernels(*device, kernels), make_solo_communicator(*device), timeout}};
}

void make_meshes(AgentSetup& setup, const DeviceMesh& world, const RankContext& context, const std::vector<Role>& roles,
                 Seconds timeout) {
  const auto role = std::ranges::find(roles, setup.workers[setup.rank].role, &Role::name);
  std::unique_ptr<Communicator> fellows;
  if (std::ranges::any_of(roles, [](const Role& any) { return !any.mesh.empty(); })) {
    const int first_rank = setup.rank - (role->mesh.empty() ? 0 : setup.workers[setup.rank].index);
    fellows = world.communicator().split(first_rank, setup.rank, world.deadline());
  }
  setup.own_mesh = role->cpu && world.device().kind() != DeviceKind::cpu
                       ? mesh_on_cpu(context.kernels, timeout)
                       : mesh_within(world, kOneWorker, make_solo_communicator(world.device()), timeout);
  setup.mesh = setup.own_mesh;
  if (!role->mesh.empty()) setup.mesh = mesh_within(world, role->mesh, std::move(fellows), timeout);
  if (setup.mesh.size() == 1) setup.own_mesh = setup.mesh;
}

std::unique_ptr<Transport> connect_processes(const DeviceMesh& world, const RankContext& context,
                                             const Options& options) {
  const auto share = [&](const std::string& own) {
    return weft::detail::all_gather_text(world, own, "the workers' addresses");
  };
  auto sockets = weft::detail::process::connect_peers(*context.job, world.rank(), context.group->address(), share,
                                                      world.deadline());
  // Silence is counted from here, so no worker may still be connecting.
  weft::detail::barrier(world, "connecting the workers");
  return make_socket_transport(world.rank(), std::move(sockets),
                               {options.max_message_bytes, options.launch.timeout, context.kernels.spin});
}

}  // namespace

std::vector<AnyFunction> detail::with_built_in(std::vector<AnyFunction> functions) {
  functions.push_back(fetch_function());
  for (const auto& more : {backward_functions(), module_functions()}) {
    functions.insert(functions.end(), more.begin(), more.end());
  }
  return functions;
}

void launch(const std::vector<Role>& roles, const std::vector<AnyFunction>& functions, const Options& options,
            const std::function<void(Worker&)>& body) {
  constexpr size_t kLeastLimit = 4096;
  check(options.timeout.count() > 0, "rpc::launch: the timeout must be positive, not {} s.", options.timeout.count());
  check(options.max_message_bytes >= kLeastLimit, "rpc::launch: max_message_bytes must be at least {}, not {}.",
        kLeastLimit, options.max_message_bytes);
  const AgentSetup common{.workers = workers_of(roles),
                          .functions = with_built_in(functions),
                          .timeout = options.timeout,
                          .max_message_bytes = options.max_message_bytes};
  const int size = static_cast<int>(common.workers.size());
  if (const auto assignment = weft::detail::process::read_assignment()) {
    check(assignment->world_size == size, "{} started {} processes, but the roles have {} workers. Start one for each.",
          assignment->launcher, assignment->world_size, size);
  }
  Inboxes inboxes(size);
  // A process stays connected until it has left the job, so that its peers hear of its error and not of its death.
  std::shared_ptr<Transport> sockets;

  weft::detail::launch_ranks(
      {{"workers", size}}, options.launch, [&](const DeviceMesh& world, const RankContext& context) {
        weft::detail::check_same_on_all_ranks(world, "the roles and options", describe_job(roles, options));
        AgentSetup setup = common;
        setup.rank = world.rank();
        setup.job = context.job;
        make_meshes(setup, world, context, roles, options.launch.timeout);
        if (context.group) sockets = connect_processes(world, context, options);
        setup.transport = context.group ? sockets : inboxes.connect(setup.rank, context.job, context.kernels.spin);

        const auto agent = std::make_shared<Agent>(std::move(setup));
        body(agent->worker());
        agent->shut_down();
      });
}

}  // namespace weft::rpc
