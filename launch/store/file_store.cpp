#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "weft/launch/store/store.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail::process {
namespace {

/// A value is written under another name, then renamed or linked into place: both are atomic, on NFS too.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> get(const std::string& key, Deadline /*deadline*/) override {
    // Opening the folder makes an NFS client forget that the file was absent.
    const Descriptor refresh(::open(folder_.c_str(), O_RDONLY | O_CLOEXEC));
    std::ifstream file(path_of(key), std::ios::binary);
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  void set(const std::string& key, const std::string& value, Deadline /*deadline*/) override {
    if (::rename(write_temporary(value).c_str(), path_of(key).c_str()) != 0) cannot_write();
  }

  std::string claim(const std::string& key, const std::string& value, Deadline deadline) override {
    const std::string temporary = write_temporary(value);
    const ScopeExit remove([&] { ::unlink(temporary.c_str()); });
    if (::link(temporary.c_str(), path_of(key).c_str()) != 0 && errno != EEXIST) cannot_write();
    return get(key, deadline).value_or(value);
  }

  void erase(const std::string& key, Deadline /*deadline*/) override { ::unlink(path_of(key).c_str()); }

  void discard() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  std::filesystem::path path_of(std::string key) const {
    std::ranges::replace(key, '/', '.');
    return folder_ / key;
  }

  std::string write_temporary(const std::string& value) const {
    std::error_code error;
    std::filesystem::create_directories(folder_, error);
    if (error) cannot_write(error.value());
    std::string path = folder_ / "draft.XXXXXX";
    const Descriptor file(mkostemp(path.data(), O_CLOEXEC));
    if (!file || ::write(file.get(), value.data(), value.size()) != std::ssize(value)) cannot_write();
    return path;
  }

  [[noreturn]] void cannot_write(int cause = errno) const {
    fail("can't write in {}: {}. WEFT_RENDEZVOUS_DIR must name a folder that every host can write.", folder_.string(),
         std::strerror(cause));
  }

  const std::filesystem::path folder_;
};

}  // namespace

std::unique_ptr<Store> make_file_store(const std::string& folder, const std::string& job) {
  return std::make_unique<FileStore>(std::filesystem::path(folder) / ("weft-" + job_digest(job)));
}

}  // namespace weft::detail::process
