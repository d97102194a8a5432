#include "weft/analysis/workload.h"

#include "weft/runtime/error.h"

namespace weft {

void detail::run_workload(const Workload& workload, const DeviceMesh& mesh, const StepFunction& step) {
  int calls = 0;
  workload(mesh, [&](Trainer& trainer, const Batch& batch) {
    check(++calls == 1, "the workload called its step function twice; one step is all that is looked at.");
    step(trainer, batch);
  });
  check(calls == 1, "the workload returned without calling its step function with a Trainer and a batch.");
}

}  // namespace weft
