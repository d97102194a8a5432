#include "weft/cli/launcher/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstring>

#include "weft/runtime/error.h"

namespace weft::detail::process {
namespace {

/// A pipe's capacity, and the longest line that is passed on in one piece.
constexpr size_t kPipeBytes = 64 << 10;

struct Pipe {
  Pipe() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) fail("can't make a pipe: {}. Raise the limit: ulimit -n.", std::strerror(errno));
    read_end = Descriptor(ends[0]);
    write_end = Descriptor(ends[1]);
  }

  Descriptor read_end, write_end;
};

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains({*entry, std::strcspn(*entry, "=")})) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

Child::Child(int rank, std::vector<std::string> command, const std::map<std::string, std::string>& variables)
    : rank_(rank) {
  auto environment = environment_with(variables);
  const auto argv = null_terminated(command), envp = null_terminated(environment);
  Pipe output, errors, exec_failure;
  const pid_t parent = getpid();

  pid_ = fork();
  if (pid_ < 0) fail("can't start a process for rank {}: {}.", rank, std::strerror(errno));
  if (pid_ == 0) {
    // The parent has threads, so nothing here may allocate.
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output.write_end.get(), STDOUT_FILENO);
    dup2(errors.write_end.get(), STDERR_FILENO);
    const sigset_t none{};
    sigprocmask(SIG_SETMASK, &none, nullptr);
    execvpe(argv[0], argv.data(), envp.data());
    const int cause = errno;
    _exit(write(exec_failure.write_end.get(), &cause, sizeof cause) > 0 ? 1 : 2);
  }

  exec_failure.write_end = Descriptor();
  if (int cause = 0; read(exec_failure.read_end.get(), &cause, sizeof cause) > 0) {
    reap();
    fail("can't run \"{}\": {}.", command[0], std::strerror(cause));
  }
  streams_[0].pipe = std::move(output.read_end);
  streams_[1].pipe = std::move(errors.read_end);
  for (const Stream& stream : streams_) fcntl(stream.pipe.get(), F_SETFL, O_NONBLOCK);
}

Child::~Child() {
  if (running()) reap();
}

void Child::signal(int number) const {
  if (running()) kill(-pid_, number);
}

void Child::reap() {
  // The group's id can't be reused before its leader is reaped, so this reaches no other process.
  signal(SIGKILL);
  waitpid(pid_, &status_.emplace(), 0);
}

void Child::watch(std::vector<pollfd>& watched) const {
  for (const Stream& stream : streams_) watched.push_back({stream.pipe.get(), POLLIN});
}

void Child::update(bool grace) {
  if (!running()) return;
  siginfo_t ended{};
  waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT);
  const bool terminated = ended.si_code == CLD_KILLED && (ended.si_status == SIGTERM || ended.si_status == SIGHUP);
  const bool lasts = grace && terminated && (streams_[0].pipe || streams_[1].pipe);
  if (ended.si_pid != 0 && !lasts) reap();
  for (Stream& stream : streams_) forward(stream, !running());
}

void Child::forward(Stream& stream, bool to_the_end) {
  if (!stream.pipe) return;
  char bytes[kPipeBytes];
  const ssize_t count = read(stream.pipe.get(), bytes, sizeof bytes);
  std::string& text = stream.partial_line.append(bytes, std::max<ssize_t>(count, 0));
  if (count == 0 || to_the_end) stream.pipe = Descriptor();
  const bool cannot_wait = !stream.pipe || (text.size() >= kPipeBytes && text.find('\n') == text.npos);
  if (cannot_wait && !text.empty() && text.back() != '\n') text += '\n';

  size_t begin = 0;
  bool in_weft_error = false;  // One of several lines comes in a single write, and its first line stands for it.
  for (size_t end = 0; (end = text.find('\n', begin)) != text.npos; begin = end + 1) {
    const std::string_view line(&text[begin], end - begin);
    // A job's results can be piped into a reader of JSON.
    const bool is_result = rank_ == 0 && stream.destination == stdout && line.starts_with("{\"") && line.ends_with('}');
    const std::string tagged = is_result ? fmt::format("{}\n", line) : fmt::format("[rank {}] {}\n", rank_, line);
    std::fwrite(tagged.data(), 1, tagged.size(), stream.destination);  // Its reader may have gone.
    if (!line.empty() && !in_weft_error) stream.last_line = line;
    in_weft_error |= line.starts_with("weft: ") && !line.starts_with("weft: mesh");
  }
  text.erase(0, begin);
  std::fflush(stream.destination);
}

bool Child::stopped() const {
  siginfo_t info{};
  return running() && waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

std::optional<int> Child::exit_status() const {
  return status_ && WIFEXITED(*status_) ? std::optional(WEXITSTATUS(*status_)) : std::nullopt;
}

std::string Child::exit_message() const {
  if (!exit_status()) {
    return fmt::format("rank {} was ended by signal {} ({}).", rank_, WTERMSIG(*status_),
                       strsignal(WTERMSIG(*status_)));
  }
  const std::string& last_line = streams_[1].last_line;
  // The ranks of `weft train` print their error once on every host, and it need not be on this rank's stream.
  const bool quotes = !last_line.empty() && !last_line.starts_with("weft: ") && !last_line.starts_with("warning: ");
  return fmt::format("rank {} exited with status {}{}", rank_, *exit_status(), quotes ? ": " + last_line : ".");
}

}  // namespace weft::detail::process
