#pragma once

namespace weft::cli {

/// From now on, SIGTERM, Ctrl-C and SIGHUP (unless nohup ignores it) ask the process to stop rather than end it. Ctrl-C
/// again, a second or more later, ends it at once.
void catch_stop_signals();
bool stop_requested();

}  // namespace weft::cli
