// Usage: weft launch --nproc-per-node RANKS -- programs_rank SEED FOLDER
// Runs one rank of a drawn program, and leaves what it saw in the folder.

#include "tests/programs/draw.h"
#include "tests/programs/run.h"

int main(int argc, char** argv) try {
  using namespace weft::programs;
  weft::check(argc == 3, "usage: programs_rank SEED FOLDER");
  const std::filesystem::path folder = argv[2];
  run_on_mesh(draw_program(std::stoull(argv[1])), [&](int rank, const RankOutcomes& outcomes) {
    save(outcomes.recorded, folder / fmt::format("recorded-{}", rank));
    save(outcomes.eager, folder / fmt::format("eager-{}", rank));
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
