#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <thread>

#include "tests/cli/command.h"
#include "weft/train/checkpoint/checkpoint.h"

namespace weft::testing {

/// Runs of `weft train` in a scratch folder, which has a tiny model's config as model.json and a text as text.txt.
class Runs : public ::testing::Test {
 protected:
  /// The start of a command that trains that model on that text, whose 1,537 bytes make 96 samples.
  static constexpr const char* kTrain =
      "train --model model.json --data text.txt --seq 16 --batch 2 --lr 0.01 --device cpu --threads 1 --timeout 120 ";

  Runs() {
    scratch.write("model.json", R"({"model_type": "llama", "vocab_size": 256, "hidden_size": 8, "intermediate_size": 8,
                                    "num_hidden_layers": 1, "num_attention_heads": 2})");
    write_text("text.txt", "the same line again\n", 1537);
  }

  void write_text(const std::string& name, const std::string& line, size_t bytes) const {
    std::string text;
    while (text.size() < bytes) text += line;
    scratch.write(name, text.substr(0, bytes));
  }

  std::string in_scratch(const std::string& prelude = "") const { return "cd " + scratch.path() + "\n" + prelude; }
  Outcome weft(const std::string& arguments, const std::string& prelude = "") const {
    return Command(arguments, in_scratch(prelude)).wait();
  }
  Outcome train(const std::string& options, const std::string& prelude = "") const {
    return weft(kTrain + options, prelude);
  }
  /// What to put before a command, to run it as two processes.
  static std::string launcher() { return fmt::format("launch --nproc-per-node 2 -- {} ", program_path()); }

  static ::testing::AssertionResult ok(const Outcome& outcome) {
    return ::testing::AssertionResult(outcome.status == 0) << "status " << outcome.status << ": " << outcome.err;
  }

  std::vector<double> logged(const std::string& run, const std::string& key) const {
    return metric(scratch / run + "/metrics.jsonl", key);
  }
  std::vector<int64_t> saved(const std::string& run) const { return checkpoint_steps(scratch / run); }

  static void wait_until(const std::function<bool()>& holds) {
    for (int tries = 0; !holds() && tries < 6000; ++tries) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  void wait_for_a_step(const std::string& run) const {
    wait_until([&] { return !logged(run, "step").empty(); });
  }

  Scratch scratch;
};

}  // namespace weft::testing
