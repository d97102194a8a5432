#pragma once

#include <functional>
#include <memory>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "weft/runtime/buffer.h"
#include "weft/runtime/collective_kind.h"
#include "weft/runtime/view.h"

namespace weft {

enum class InstructionKind : uint8_t {
  elementwise,  ///< A formula applied to each element. Copies are of this kind.
  rowwise,      ///< Any other kernel whose speed is that of memory: norms, sums, lookups and losses.
  gemm,         ///< A matrix product, with or without an epilogue.
  attention,
  collective,  ///< Sends and receives count too.
  custom,      ///< A user's own kernel.
};

/// What a collective instruction moves, and between whom.
struct Communication {
  CollectiveKind kind = CollectiveKind::all_reduce;
  const void* communicator = nullptr;  ///< Collectives of one communicator run one after the other.
  uint64_t axes = 0;                   ///< Bit i is set if its ranks differ on axis i of the whole mesh.
  int peer_offset = 0;                 ///< Of a send or receive: the peer's rank in the whole mesh, less this one's.
  double bytes = 0;                    ///< That each rank sends, if they form a ring; for a receive, that it gets.
  /// What all its ranks must agree on, in words. A send and its receive have the same.
  std::string description;
};

namespace detail {

/// One call of a collective, which runs beside the compute stream from its start to its wait.
class CollectiveCall {
 public:
  explicit CollectiveCall(Communication communication) : communication(std::move(communication)) {}
  virtual ~CollectiveCall() = default;

  /// Takes a View for each operand. The call must not be in flight already.
  virtual void start(std::span<const View> views) = 0;
  /// Makes the compute stream wait for the result.
  virtual void wait() = 0;
  /// Stands in for `wait` when an error comes first: work that was started no longer touches its operands.
  virtual void abandon() {}
  /// Another call that does the same, and may be in flight at the same time as this one.
  virtual std::shared_ptr<CollectiveCall> duplicate() const = 0;

  Communication communication;
};

/// What an instruction does, whatever memory it is given.
struct Action {
  std::string name;
  /// Queues a kernel, given one View for each operand. It must not allocate, nor hold tensors of its own.
  std::function<void(std::span<const View>)> run;
  InstructionKind kind = InstructionKind::custom;
  double flops = 0;                            ///< Of this rank's share of a matrix product or of attention.
  std::shared_ptr<CollectiveCall> collective;  ///< Takes the place of `run` in a collective.
  /// For estimates: how much of its operands a kernel is expected to touch, if only the device knows their sizes.
  double expected_share = 1;
  bool quantized = false;  ///< Whether it is a product in 8 bits.
};

/// Whether a collective may run beside the compute stream. The passes of the same names act on it.
enum class Overlap : uint8_t {
  none,
  prefetch,  ///< It may start before its place in the program.
  defer,     ///< It, and the rest of its group of instructions, may finish after their place.
};

/// Where an instruction stands in the model, and how freely it may move.
struct Context {
  std::string scope;            ///< The path of the module that it belongs to.
  std::source_location source;  ///< The line of the model that led to it.
  Overlap overlap = Overlap::none;
  bool required = false;     ///< It is never dead code, because other ranks may use its result where this one does not.
  uint64_t defer_group = 0;  ///< Deferred instructions with the same number stay in order.
  const void* defer_target = nullptr;  ///< If set, deferred groups with the same target never overlap each other.
};

/// For a catch block. Throws the exception again, and if it is a plain Error, with the module and the line of `context`
/// added to its message. An outer block then adds nothing more.
[[noreturn]] void rethrow_at(const Context& context);

}  // namespace detail

enum class Access : uint8_t { read, write, accumulate };

namespace detail {

/// An operand of an instruction: a matrix in some allocation, and what the instruction does to it.
struct Use {
  std::shared_ptr<Allocation> allocation;  ///< Null for an absent operand.
  size_t byte_offset = 0;
  View view;  ///< All but `data`.
  Access access = Access::read;
  std::string_view role;  ///< The kernel's name for it, such as "grad_out".

  bool writes() const { return allocation && access != Access::read; }
  View view_at(std::byte* base) const {
    View result = view;
    result.data = allocation ? base + byte_offset : nullptr;
    return result;
  }
};

}  // namespace detail

struct Instruction {
  /// A collective may be split in two. Both halves have all the operands, so memory is held from one to the other.
  enum class Phase : uint8_t { whole, start, wait };

  detail::Action action;
  detail::Context context;
  std::vector<detail::Use> uses;
  Phase phase = Phase::whole;
  uint64_t id = 0;  ///< Unique on its rank, except that a start and its wait share one.

  bool asynchronous() const { return action.collective != nullptr; }
  /// Null unless it is a collective.
  const Communication* communication() const { return asynchronous() ? &action.collective->communication : nullptr; }
  bool starts_collective() const { return asynchronous() && phase != Phase::wait; }
  bool is_point_to_point() const { return asynchronous() && weft::is_point_to_point(communication()->kind); }
  /// Whether arithmetic rather than memory limits its speed, even if this rank's share happens to be empty.
  bool is_product() const { return action.kind == InstructionKind::gemm || action.kind == InstructionKind::attention; }
  /// The bytes of memory that it reads and writes.
  double bytes() const;

  void execute(std::span<const View> views) const {
    if (!asynchronous()) return action.run(views);
    if (phase != Phase::wait) action.collective->start(views);
    if (phase != Phase::start) action.collective->wait();
  }
};

/// One rank's work, in the order it is queued.
using Program = std::vector<Instruction>;

/// "start all_gather(dp)"
std::string name_with_phase(const Instruction& instruction);
/// "start all_gather(dp) in blocks.1"
std::string to_string(const Instruction& instruction);
/// A line for each instruction.
std::string to_string(const Program& program);

}  // namespace weft
