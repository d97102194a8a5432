#pragma once

#include <memory>
#include <optional>
#include <string>

#include "weft/mesh/tcp/socket.h"
#include "weft/mesh/tcp/waiting.h"
#include "weft/runtime/error.h"

namespace weft::process {

/// A request that did not get through. A later one may.
class StoreUnreachable : public Error {
 public:
  StoreUnreachable(const std::string& message, bool refused) : Error(message), refused(refused) {}

  bool refused;  ///< Nothing listens there, as opposed to silence, which a pause or a cut link would cause.
};

/// The few keys and values through which the processes of one job find each other. Any thread may use it.
/// No call waits for a key; each allows the store until its deadline to answer, and at least a second.
class Store {
 public:
  virtual ~Store() = default;

  virtual std::optional<std::string> get(const std::string& key, Deadline deadline = {}) = 0;
  virtual void set(const std::string& key, const std::string& value, Deadline deadline = {}) = 0;
  /// Sets a key unless it is set, and returns the value that it then has.
  virtual std::string claim(const std::string& key, const std::string& value, Deadline deadline = {}) = 0;
  virtual void erase(const std::string& key, Deadline deadline = {}) = 0;

  /// Whether, as of the last request, the store was made for this job and so holds no keys of an earlier one.
  virtual bool fresh() const { return false; }
  /// Removes what would outlive the job. Called once, when no process needs the store any more.
  virtual void discard() {}

  std::optional<std::string> await(const std::string& key, Deadline deadline) {
    return retry_until(deadline, [&] { return get(key, deadline); });
  }
};

/// A client of a StoreServer or of PyTorch's TCPStore, which connects when it needs to.
std::unique_ptr<Store> make_tcp_store(const Address& address, const std::string& job);

/// A file for each key, in a subfolder of `folder`, which all hosts must see.
std::unique_ptr<Store> make_file_store(const std::string& folder, const std::string& job);

/// A short name for `job`, made of letters and digits.
inline std::string job_digest(const std::string& job) { return fmt::format("{:016x}", std::hash<std::string>()(job)); }

}  // namespace weft::process
