#pragma once

#include <any>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "weft/runtime/buffer.h"
#include "weft/runtime/view.h"

namespace weft {

enum class Access : uint8_t { read, write, accumulate };

/// Whether a collective may run beside the compute stream. The passes of the same names act on it.
enum class Overlap : uint8_t {
  none,
  prefetch,  ///< It may start before its place in the program.
  defer,     ///< It, and the rest of its batch of instructions, may finish after their place.
};

/// One end of a transfer between two ranks of a lane.
struct Message {
  bool outgoing = false;
  int peer = 0;
};

/// What a collective moves.
struct Traffic {
  uint64_t axes = 0;  ///< Bit i is set if its ranks differ on axis i of the whole mesh.
  double bytes = 0;   ///< That each rank sends, if they form a ring; for a receive, that it gets.
};

/// What an instruction does, whatever memory it is given.
struct Action {
  std::string name;
  /// Queues the work, given one View for each operand. It must not allocate, nor hold tensors of its own.
  std::function<void(std::span<const View>)> run;
  /// Set where `run` only starts the work, on the communication stream. Makes the compute stream wait for it.
  std::function<void()> wait;
  /// Asynchronous actions of one lane are prefetched one at a time.
  const void* lane = nullptr;
  /// Stands in for `wait` when an error comes first: work that was started no longer touches its operands.
  std::function<void()> abandon;
  /// Of a collective: what every rank of its lane must do at this place.
  std::string signature;
  /// Set for a send or a receive. Its peer counts on it, so it is never dead code.
  std::optional<Message> message;
  /// Set for every collective, send and receive.
  std::optional<Traffic> traffic;
  /// Set for matrix products, even where this rank's share is empty.
  std::optional<double> flops;
  /// Whether it may be run on any range of the rows of its first operand and its last, together.
  bool by_rows = false;
  /// Whatever its maker wants to tell an edit of the program.
  std::any detail;
};

/// Where an instruction stands in the model, and how freely it may move.
struct Context {
  std::string scope;            ///< The path of the module that it belongs to.
  std::source_location source;  ///< The line of the model that led to it.
  Overlap overlap = Overlap::none;
  uint64_t batch = 0;  ///< Deferred instructions with the same number stay in order.
};

/// An instruction's use of memory.
struct Use {
  std::shared_ptr<Allocation> allocation;  ///< Null for an absent operand.
  size_t byte_offset = 0;
  View view;  ///< All but `data`.
  Access access = Access::read;

  View view_at(std::byte* base) const {
    View result = view;
    result.data = allocation ? base + byte_offset : nullptr;
    return result;
  }
};

struct Instruction {
  /// Which part of the action this is. A start and its wait have the same uses, so memory is held between the two.
  enum class Phase : uint8_t { whole, start, wait };

  Action action;
  Context context;
  std::vector<Use> uses;
  Phase phase = Phase::whole;

  bool asynchronous() const { return action.wait != nullptr; }
  void execute(std::span<const View> views) const {
    if (phase != Phase::wait) action.run(views);
    if (phase != Phase::start && asynchronous()) action.wait();
  }
};

/// One rank's work, in the order it is queued.
using Program = std::vector<Instruction>;

/// A line for each instruction, such as "start all_gather(dp) in blocks.1".
std::string to_string(const Program& program);

}  // namespace weft
