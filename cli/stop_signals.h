#pragma once

namespace weft::cli {

/// From now on, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, Ctrl-C and SIGHUP (unless nohup ignores it) ask the process to stop
/// rather than end it. Ctrl-C again, a second or more later, ends it at once.
void catch_stop_signals();
bool stop_requested();

/// From now on, writing to a pipe that nobody reads fails, and doesn't end the process. Ctrl-C also ends the `tee` that
/// reads a run's output, and the next line mustn't end the run before it has saved.
void survive_closed_pipes();

}  // namespace weft::cli
