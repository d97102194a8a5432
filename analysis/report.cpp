#include "weft/analysis/report.h"

#include <algorithm>
#include <array>
#include <map>

#include "weft/analysis/cuts.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

constexpr size_t kMostColumns = 4;

std::string format_flops(double flops) {
  constexpr std::string_view kPrefixes = "kMGTPEZ";
  size_t prefix = 0;
  for (flops /= 1e3; flops >= 999.5 && prefix + 1 < kPrefixes.size(); flops /= 1e3) ++prefix;
  return fmt::format("{:.3g} {}FLOP", flops, kPrefixes[prefix]);
}

/// "15T", "1.5B" or "2048".
std::string format_count(double count) {
  for (const auto& [unit, letter] : {std::pair{1e12, 'T'}, {1e9, 'B'}, {1e6, 'M'}}) {
    if (count >= unit) return fmt::format("{:.4g}{}", count / unit, letter);
  }
  return fmt::format("{:.0f}", count);
}

std::string format_duration(double seconds) {
  for (const auto& [unit, name] : {std::pair<double, const char*>{86400, "days"}, {3600, "hours"}, {60, "minutes"}}) {
    if (seconds >= 2 * unit) return fmt::format("{:.1f} {}", seconds / unit, name);
  }
  return fmt::format("{:.1f} s", seconds);
}

/// Ranks of one pipeline stage differ only by shards that are a little shorter, so the largest few say enough.
std::vector<const RankPlan*> choose_columns(const Plan& plan) {
  std::vector<const RankPlan*> ranks;
  ranks.reserve(plan.recorded.size());
  for (const RankPlan& rank : plan.recorded) ranks.push_back(&rank);
  std::ranges::stable_sort(ranks, std::greater(), [](const RankPlan* rank) { return rank->memory.total(); });
  ranks.resize(std::min(ranks.size(), kMostColumns));
  std::ranges::sort(ranks, {}, &RankPlan::rank);
  return ranks;
}

class Table {
 public:
  explicit Table(std::vector<const RankPlan*> columns) : columns_(std::move(columns)) {}

  void add(std::string_view label, const std::function<std::string(const RankPlan&)>& cell) {
    text += fmt::format("{:<32}", label);
    for (const RankPlan* rank : columns_) text += fmt::format("{:>{}}", cell(*rank), kWidth);
    text += '\n';
  }

  void add_bytes(std::string_view label, const std::function<size_t(const MemoryUse&)>& part) {
    add(label, [&](const RankPlan& rank) { return format_bytes(part(rank.memory)); });
  }

  std::string text;

 private:
  static constexpr int kWidth = 19;

  std::vector<const RankPlan*> columns_;
};

void add_memory(Table& table, const Plan& plan) {
  table.add("Memory", [&](const RankPlan& rank) {
    const auto others = std::ranges::count(plan.recording_of, plan.recording_of[rank.rank]) - 1;
    return fmt::format("rank {}{}", rank.rank, others > 0 ? fmt::format(" (+{})", others) : "");
  });
  table.add_bytes("  weights", &MemoryUse::weights);
  table.add_bytes("  gradients", &MemoryUse::gradients);
  table.add_bytes("  optimizer", &MemoryUse::optimizer);
  table.add_bytes("  batch and tables", &MemoryUse::inputs);
  table.add_bytes("  arena: gathered weights", &MemoryUse::gathered_weights);
  table.add_bytes("  arena: unreduced gradients", &MemoryUse::unreduced_gradients);
  table.add_bytes("  arena: activations", &MemoryUse::activations);
  table.add_bytes("  peak (exact)", &MemoryUse::total);
  for (size_t i = 0; i < plan.largest().allowances.parts().size(); ++i) {
    table.add("  allowance: " + plan.largest().allowances.parts()[i].name,
              [&](const RankPlan& rank) { return format_bytes(rank.allowances.parts()[i].item); });
  }
  table.add("  with allowances", [](const RankPlan& rank) { return format_bytes(rank.bytes_with_allowances()); });
}

void add_collectives(Table& table, const Plan& plan) {
  std::map<std::pair<AxisSet, std::string>, std::map<int, std::string>> cells;
  for (const RankPlan& rank : plan.recorded) {
    for (const auto& [axes, kind, count, bytes] : rank.collectives()) {
      cells[{axes, kind}][rank.rank] = fmt::format("{}, {}", count, format_bytes(std::llround(bytes)));
    }
  }
  if (!cells.empty()) table.text += "\nCollectives in a step, and the bytes that a rank sends in them\n";
  for (auto& row : cells) {
    table.add(fmt::format("  {}: {}", to_string(axes_in(plan.mesh, row.first.first)), row.first.second),
              [&](const RankPlan& rank) { return row.second.try_emplace(rank.rank, "none").first->second; });
  }
}

}  // namespace

std::string to_string(const Plan& plan) {
  Table table(choose_columns(plan));
  add_memory(table, plan);
  add_collectives(table, plan);
  table.text += '\n';
  table.add("Matrix products in a step", [](const RankPlan& rank) { return format_flops(rank.flops()); });

  std::string text = std::move(table.text);
  const size_t ranks = plan.recording_of.size(), kinds = plan.recorded.size();
  if (ranks == 1) return text;
  text += fmt::format("\nAll {} ranks do {} in a step.", ranks, format_flops(plan.flops()));
  if (kinds < ranks) text += " (+n) counts the other ranks with the same shard shapes.";
  if (kinds > kMostColumns)
    text += fmt::format("\nThe columns are the {} largest of {} kinds of rank.", kMostColumns, kinds);
  if (!plan.problem.empty()) return text + "\nThe step can't run: " + plan.problem + '\n';
  text += "\nAll ranks' collectives match.";
  if (const size_t stages = plan.stages().size(); stages > 1) {
    text += fmt::format(
        " Sends and receives pair up and can't deadlock.\nBy their FLOPs, the {} stages are idle for "
        "{:.1f}% of a step (the bubble).",
        stages, 100 * bubble_share(plan));
  }
  return text + '\n';
}

std::string list_programs(const RankPlan& plan) {
  std::string text;
  if (plan.micro_batches_left_out > 0) {
    text = fmt::format("The pipeline's middle repeats for {} more micro-batches, which are left out here.\n",
                       plan.micro_batches_left_out);
  }
  for (const auto& [name, repeats, instructions] : plan.programs) {
    text += fmt::format("Rank {}, {}{}:\n", plan.rank, name, repeats > 1 ? fmt::format(" ({} times)", repeats) : "");
    for (const Instruction& instruction : *instructions) {
      std::string line = fmt::format("  {:<28} {:<38} ", name_with_phase(instruction), instruction.context.scope);
      if (instruction.starts_collective()) {
        line += fmt::format("{:>10}  {}", format_bytes(static_cast<size_t>(instruction.communication()->bytes)),
                            to_string(instruction.context.source));
      }
      text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
    }
  }
  return text;
}

std::string list_candidates(const std::vector<Candidate>& candidates, size_t rows, const StepWork& work) {
  std::string text;
  const auto add_row = [&](const std::array<std::string, 8>& cells) {
    text += fmt::format("{:<28}{:>12}  {:<10}{:>10}{:>11}{:>11}", cells[0], cells[1], cells[2], cells[3], cells[4],
                        cells[5]);
    if (work.seconds_at_peak > 0) text += fmt::format("{:>7}", cells[6]);
    if (work.tokens_in_run > 0) text += fmt::format("{:>14}", cells[7]);
    text += '\n';
  };
  add_row({"mesh", "micro-batch", "recompute", "memory", "step", "tokens/s", "MFU",
           format_count(work.tokens_in_run) + " tokens"});
  for (const auto& [choice, bytes, seconds] : std::span(candidates).first(std::min(rows, candidates.size()))) {
    add_row({to_string(choice.mesh), std::to_string(choice.micro_batch), name_of(choice.recompute), format_bytes(bytes),
             fmt::format("{:.3f} s", seconds), fmt::format("{:.0f}", work.tokens_per_second(seconds)),
             fmt::format("{:.1f}%", 100 * work.mfu(seconds)), format_duration(work.seconds_of_run(seconds))});
  }
  return text;
}

std::string describe_estimate(const Estimate& estimate, const Hardware& hardware, const StepWork& work) {
  const double seconds = estimate.seconds();
  std::string text =
      fmt::format("Estimate for {}: {:.3f} s a step, or {:.0f} tokens/s{}.\n", hardware.name, seconds,
                  work.tokens_per_second(seconds),
                  work.seconds_at_peak > 0 ? fmt::format(", at {:.1f}% MFU", 100 * work.mfu(seconds)) : "");
  text += fmt::format("That is {:.3f} s of compute and {:.3f} s of communication that it doesn't hide{}.\n",
                      estimate.compute, estimate.communication,
                      estimate.bubble > 0 ? fmt::format(", with {:.3f} s of bubble", estimate.bubble) : "");
  if (work.tokens_in_run == 0) return text;
  return text + fmt::format("{} tokens take {}.\n", format_count(work.tokens_in_run),
                            format_duration(work.seconds_of_run(seconds)));
}

std::string to_string(const std::source_location& source) {
  if (source.line() == 0) return {};
  const std::string_view path = source.file_name();
  const size_t folder = path.rfind('/', path.rfind('/') - 1);
  return fmt::format("{}:{}", path.substr(folder + 1), source.line());
}

const char* name_of(Recompute recompute) {
  return recompute == Recompute::none ? "none" : recompute == Recompute::cheap ? "cheap" : "block";
}

}  // namespace weft
