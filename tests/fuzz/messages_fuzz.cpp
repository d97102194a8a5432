// A libFuzzer target for the bytes that a worker reads from a peer; scripts/fuzz runs it. They go through the message
// reader, and on to a worker that decodes and serves them. Any input may be refused with an Error. Anything else, such
// as another exception, a sanitizer's report or a huge allocation, is a fault.

#include <fstream>

#include "weft/nn/layers.h"
#include "weft/rpc/agent.h"
#include "weft/rpc/rpc.h"

namespace weft::rpc::detail {
namespace {

constexpr size_t kLimit = 1 << 20;
constexpr int kServer = 0, kClient = 1;

using Mixture = std::map<std::string, std::tuple<std::optional<Tensor>, std::vector<bool>, RRef<int>>>;

const Function echo("echo", [](const Mixture& mixture) { return mixture; });
const Function make_module("make_module", [](Worker& worker) { return host(worker, std::make_shared<Linear>(2, 2)); });

struct Queue final : Transport {
  void send(int receiver, Message message) override { on_send(receiver, std::move(message)); }
  std::optional<Message> receive(Deadline /*deadline*/) override {
    if (messages.empty()) return std::nullopt;
    Message message = std::move(messages.front());
    messages.pop_front();
    return message;
  }

  std::function<void(int, Message)> on_send = [](int /*receiver*/, const Message& /*message*/) {};
  std::deque<Message> messages;
};

std::shared_ptr<Agent> make_agent(int rank, const std::shared_ptr<Queue>& queue, Seconds timeout) {
  static const auto device = make_cpu_device();
  static const DeviceMesh mesh({{"worker", 1}},
                               {device, make_kernels(*device, {.threads = 1}), make_solo_communicator(*device)});
  return std::make_shared<Agent>(AgentSetup{{{"server"}, {"client"}, {"other"}},
                                            rank,
                                            mesh,
                                            mesh,
                                            with_built_in({echo, make_module}),
                                            timeout,
                                            kLimit,
                                            std::make_shared<weft::detail::Job>(3),
                                            queue});
}

/// Writes what a real client sends, as a seed, to the folder that scripts/fuzz has made.
void record_session(const std::string& name, const std::function<void(Worker&)>& session) {
  const auto to_server = std::make_shared<Queue>(), to_client = std::make_shared<Queue>();
  const auto server = make_agent(kServer, to_server, Seconds(10)), client = make_agent(kClient, to_client, Seconds(10));
  std::deque<Blob> pieces;
  to_server->on_send = [&](int /*receiver*/, Message message) { to_client->messages.push_back(std::move(message)); };
  to_client->on_send = [&](int /*receiver*/, Message message) {
    append_for_writing(message, pieces);
    message.sender = kClient;
    to_server->messages.push_back(std::move(message));
    server->poll();
  };
  session(client->worker());
  std::ofstream file("messages/" + name, std::ios::binary);
  for (const Blob& piece : pieces) file.write(reinterpret_cast<const char*>(piece.data.get()), piece.size);
}

void record_seeds() {
  record_session("values", [](Worker& client) {
    const Tensor tensor = Tensor::zeros(client.mesh().device(), {2, 3}, DType::bf16);
    client.remote("server", echo, {{"a", {tensor, {true}, client.make_rref<int>(1)}}, {"b", {}}}).to_here();
  });
  record_session("training", [](Worker& client) {
    const RemoteModule module = client.remote("server", make_module);
    const Gradients gradients = backward(client, sum(module(full(client.mesh(), {3, 2}, 1.0F).detach(true))));
    DistributedOptimizer({module}, AdamW{}).step(gradients);
    module.load_state_dict(module.get_gradients(gradients));
  });
}

void serve(std::span<const std::byte> input) {
  const auto queue = std::make_shared<Queue>();
  const auto server = make_agent(kServer, queue, Seconds(0.001));
  MessageReader reader(kLimit);
  try {
    while (!input.empty()) {
      if (auto message = reader.consume(input)) queue->messages.push_back(*std::move(message));
    }
  } catch (const Error& error) {
    queue->messages.push_back({.kind = Message::Kind::lost, .bytes = error.what()});
  }
  for (Message& message : queue->messages) message.sender = kClient;
  server->poll();
}

}  // namespace
}  // namespace weft::rpc::detail

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  weft::rpc::detail::record_seeds();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    weft::rpc::detail::serve(std::as_bytes(std::span(data, size)));
    return 0;
  } catch (const weft::Error&) {
    return 0;
  }
}
