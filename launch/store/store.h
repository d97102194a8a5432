#pragma once

#include <memory>
#include <optional>
#include <string>

#include "weft/mesh/tcp/socket.h"
#include "weft/mesh/tcp/waiting.h"
#include "weft/runtime/error.h"

namespace weft::detail::process {

/// The error for a request that did not get through to the store. A later request may succeed.
class StoreUnreachable : public Error {
 public:
  StoreUnreachable(const std::string& message, bool refused) : Error(message), refused(refused) {}

  /// True if nothing listens at the store's address. False if it only gave no answer, as when it is paused or a link
  /// is cut.
  bool refused;
};

/// The few keys and values through which the processes of one job find each other. Any thread may use it.
/// Only `await` waits for a key to appear. The other calls give the store until their deadline to answer, and at least
/// one second.
class Store {
 public:
  virtual ~Store() = default;

  virtual std::optional<std::string> get(const std::string& key, Deadline deadline = {}) = 0;
  virtual void set(const std::string& key, const std::string& value, Deadline deadline = {}) = 0;
  /// Sets a key unless it is set, and returns the value that it then has.
  virtual std::string claim(const std::string& key, const std::string& value, Deadline deadline = {}) = 0;
  virtual void erase(const std::string& key, Deadline deadline = {}) = 0;

  /// Whether the store was started for this job, and so holds no keys of an earlier one. It is known only after the
  /// first request.
  virtual bool fresh() const { return false; }
  /// Removes what would outlive the job. Called once, when no process needs the store any more.
  virtual void discard() {}

  std::optional<std::string> await(const std::string& key, Deadline deadline) {
    return retry_until(deadline, [&] { return get(key, deadline); });
  }
};

/// A client of a StoreServer or of PyTorch's TCPStore. It connects at its first request, and again after an error.
std::unique_ptr<Store> make_tcp_store(const Address& address, const std::string& job);

/// A file for each key, in a subfolder of `folder`, which all hosts must see.
std::unique_ptr<Store> make_file_store(const std::string& folder, const std::string& job);

/// A short name for `job`, made of letters and digits.
inline std::string job_digest(const std::string& job) { return fmt::format("{:016x}", std::hash<std::string>()(job)); }

}  // namespace weft::detail::process
