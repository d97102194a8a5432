#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "tests/cli/runs.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;

class Logs : public Runs {
 protected:
  /// Makes the named pipe "pipe", and opens it. It is full at the start, as if its reader had stalled long ago.
  int stalled_pipe() {
    EXPECT_EQ(mkfifo((scratch / "pipe").c_str(), 0600), 0);
    const int descriptor = pipe_.emplace(scratch / "pipe", O_RDWR | O_NONBLOCK).descriptor();
    const std::string filler(4096, '\n');
    while (write(descriptor, filler.data(), filler.size()) > 0) continue;
    return descriptor;
  }

 private:
  std::optional<OpenFile> pipe_;
};

TEST_F(Logs, ACopyOfARunAndItsOriginalLoseNoneOfEachOthersLines) {
  ASSERT_TRUE(ok(train("--steps 2 --out a --metrics log")));
  std::filesystem::copy(scratch / "a", scratch / "b", std::filesystem::copy_options::recursive);
  ASSERT_TRUE(ok(weft("train --out a --steps 5")));
  const std::string of_a = contents_of(scratch / "log");
  ASSERT_TRUE(ok(weft("train --out b --steps 3")));
  const std::string of_b = contents_of(scratch / "log");
  EXPECT_EQ(of_b, contents_of(scratch / "b/metrics.jsonl"));
  ASSERT_TRUE(ok(weft("train --out a --steps 6")));
  EXPECT_EQ(contents_of(scratch / "log.1"), of_a);
  EXPECT_EQ(contents_of(scratch / "log.2"), of_b);
  EXPECT_THAT(metric(scratch / "log", "step"), ElementsAre(1, 2, 6));
}

TEST_F(Logs, APipeThatNobodyOpensCostsAWarning) {
  const Outcome outcome = train("--steps 2 --out run --metrics pipe", "mkfifo pipe");
  EXPECT_TRUE(ok(outcome));
  EXPECT_THAT(outcome.err, HasSubstr("nothing is reading pipe"));
  EXPECT_THAT(saved("run"), ElementsAre(2));
}

TEST_F(Logs, AStalledReaderHoldsUpNeitherTrainingNorASignal) {
  stalled_pipe();
  Command run(kTrain + std::string("--steps 1000000 --out run --metrics pipe >pipe 2>&1"), in_scratch());
  wait_until([&] { return logged("run", "step").size() > 2; });
  run.signal(SIGTERM);
  EXPECT_EQ(run.wait().status, 75);
  EXPECT_THAT(saved("run"), ElementsAre(logged("run", "step").size()));
}

TEST_F(Logs, AReaderThatComesBackGetsEveryLine) {
  const int pipe = stalled_pipe();
  Command run(kTrain + std::string("--steps 4 --out run --metrics pipe"), in_scratch());
  wait_until([&] { return logged("run", "step").size() == 4; });
  std::string text;
  wait_until([&] {
    std::string part(1 << 20, '\0');
    text.append(part, 0, std::max<ssize_t>(read(pipe, part.data(), part.size()), 0));
    return text.find(R"("step": 4)") != std::string::npos;
  });
  EXPECT_EQ(run.wait().err, "");
  EXPECT_EQ(text.substr(text.find('{')), contents_of(scratch / "run/metrics.jsonl"));
}

TEST_F(Logs, AnInterruptedValidationIsLoggedOnceByTheResume) {
  for (const int steps : {1, 2}) {
    const std::string run = fmt::format("run{}", steps);
    write_text("long.txt", "held out\n", 1 << 22);
    Command first(
        fmt::format("{} --steps {} --validate-every 1 --validation long.txt --out {} --export {}/model >{}.out", kTrain,
                    steps, run, run, run),
        in_scratch());
    const std::string output = scratch / run + ".out";
    wait_until([&] { return is_file(output) && contents_of(output).find("step 1/") != std::string::npos; });
    first.signal(SIGTERM);
    ASSERT_EQ(first.wait().status, 75);
    ASSERT_THAT(logged(run, "validation_loss"), SizeIs(0));

    write_text("long.txt", "held out\n", 40);
    for (int again = 0; again < 2; ++again)
      ASSERT_TRUE(ok(weft(fmt::format("train --out {0} --metrics {0}.log", run))));
    EXPECT_THAT(logged(run, "validation_loss"), SizeIs(steps));
    EXPECT_EQ(metric(scratch / run + ".log", "validation_loss"), logged(run, "validation_loss"));
    EXPECT_TRUE(is_file(scratch / run + "/model/model.safetensors"));
  }
}

}  // namespace
}  // namespace weft::testing
