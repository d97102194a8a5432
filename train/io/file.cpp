#include "weft/train/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>

#include "weft/runtime/dtype.h"
#include "weft/runtime/error.h"

static_assert(std::endian::native == std::endian::little, "all the file formats are little-endian");

namespace weft::detail {
namespace {

/// A fault may map the pages around the one touched, up to a huge page, so memory is released in such units.
constexpr int64_t kReleaseUnit = 2 << 20;
/// Writing to the disk starts after this many bytes, so that it overlaps the rest of the copy.
constexpr int64_t kFlushInterval = 16 << 20;

/// The part of `mapping` that covers a range in whole units.
std::span<std::byte> covering(std::span<std::byte> mapping, int64_t offset, int64_t bytes, int64_t unit) {
  const int64_t begin = offset / unit * unit;
  return mapping.subspan(begin, std::min(round_up(offset + bytes, unit), std::ssize(mapping)) - begin);
}

int64_t written_at(const struct stat& status) { return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec; }

}  // namespace

void fail_on_file(std::string_view action, const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}.", action, path, reason);
}

OpenFile::OpenFile(const std::string& path, int flags) : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_on_file((flags & O_CREAT) != 0 ? "write" : "read", path);
}

OpenFile::~OpenFile() { close(descriptor_); }

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const OpenFile file(path_, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) fail_on_file("read", path_);
  check(S_ISREG(status.st_mode), "{} is a {}; give the name of a file.", path_,
        S_ISDIR(status.st_mode) ? "folder" : "pipe or device");
  size_ = status.st_size;
  inode_ = status.st_ino;
  written_at_ = written_at(status);
  if (size_ == 0) return;
  void* mapping = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (mapping == MAP_FAILED) fail_on_file("map", path_);
  mapping_.reset(static_cast<std::byte*>(mapping), [size = size_](std::byte* data) { munmap(data, size); });
  // Each window asks for exactly what it needs; reading ahead would multiply the traffic of a shuffled pass.
  madvise(mapping, size_, MADV_RANDOM);
}

MappedFile::Window MappedFile::window(int64_t offset, int64_t bytes) const {
  if (offset < 0 || bytes < 0 || bytes > size_ - offset) {
    fail("{} is cut short: it has {} bytes, and {} are needed at offset {}. Copy or make it again.", path_, size_,
         bytes, offset);
  }
  if (bytes == 0) return {{}, {}};
  const std::span mapping(mapping_.get(), size_);
  const std::span pages = covering(mapping, offset, bytes, getpagesize());
  // The kernel caps how much one request reads, so a long range is asked for in parts.
  constexpr int64_t kRequest = 128 << 10;
  for (int64_t done = 0; done < std::ssize(pages); done += kRequest) {
    madvise(pages.data() + done, std::min(kRequest, std::ssize(pages) - done), MADV_WILLNEED);
  }
  // This reports what touching the pages would turn into SIGBUS. Linux before 5.14 refuses it, with EINVAL.
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which glibc names only from 2.35 on.
  if (madvise(pages.data(), pages.size(), kPopulateRead) != 0 && errno == EFAULT) {
    fail("cannot read {} at offset {}: it was cut short while in use, or its disk has failed.", path_, offset);
  }
  return {mapping.subspan(offset, bytes), covering(mapping, offset, bytes, kReleaseUnit)};
}

MappedFile::Window::~Window() { madvise(to_release_.data(), to_release_.size(), MADV_DONTNEED); }

std::string MappedFile::head(int64_t bytes) const { return std::string(window(0, std::min(bytes, size_)).text()); }

void MappedFile::check_unchanged() const {
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0 || status.st_ino != inode_) return;
  if (status.st_size == size_ && written_at(status) == written_at_) return;
  fail("{} was {} while in use; put it back as it was.", path_, status.st_size < size_ ? "cut short" : "changed");
}

OutputFile::OutputFile(std::string path)
    : path_(std::move(path)), temporary_(path_ + ".partial"), file_(temporary_, O_WRONLY | O_CREAT) {
  // The temporary's name is fixed, so that one left by a crash is reused; the lock keeps two live writers apart.
  check(flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another job is writing {}.", path_);
  if (ftruncate(file_.descriptor(), 0) != 0) fail_on_file("write", path_);
}

OutputFile::~OutputFile() {
  if (!committed_) unlink(temporary_.c_str());
}

void OutputFile::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file_.descriptor(), bytes.data(), std::min(std::ssize(bytes), kFlushInterval), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_on_file("write", path_);
    offset += count;
    bytes = bytes.subspan(count);
    bytes_since_flush_ += count;
    if (bytes_since_flush_ >= kFlushInterval) {
      sync_file_range(file_.descriptor(), 0, 0, SYNC_FILE_RANGE_WRITE);
      bytes_since_flush_ = 0;
    }
  }
}

void OutputFile::sync() const {
  if (fsync(file_.descriptor()) != 0) fail_on_file("write", path_);
}

void OutputFile::commit() {
  sync();
  rename_path(temporary_, path_);
  committed_ = true;
}

std::string read_file(const std::string& path, int64_t limit) {
  const MappedFile file(path);
  check(file.size() <= limit, "{} has {} bytes, and a file of its kind may have {}; check that it is the right one.",
        path, file.size(), limit);
  return file.head(limit);
}

void write_file(const std::string& path, std::string_view contents) {
  OutputFile file(path);
  file.write(0, std::as_bytes(std::span(contents)));
  file.commit();
}

bool is_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool has_appeared(const std::string& path) {
  if (is_file(path)) return true;
  std::filesystem::path folder;
  for (const std::filesystem::path& part : std::filesystem::absolute(path).parent_path()) {
    const int descriptor = open((folder /= part).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) close(descriptor);
  }
  return is_file(path);
}

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of("/\0", 0, 2) == std::string_view::npos;
}

std::string resolved_path(const std::string& path) {
  std::error_code error;
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  check(!error, "cannot reach {}: {}.", path, error.message());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool is_inner_path(std::string_view path) {
  for (size_t slash = 0; (slash = path.find('/')) != std::string_view::npos; path.remove_prefix(slash + 1)) {
    if (!is_plain_name(path.substr(0, slash))) return false;
  }
  return is_plain_name(path);
}

std::vector<std::string> list_folder(const std::string& path) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) names.push_back(entry.path().filename());
  check(!error, "cannot read the folder {}: {}.", path, error.message());
  return names;
}

void remove_path(const std::string& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  check(!error, "cannot remove {}: {}.", path, error.message());
}

void rename_path(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_on_file("write", to);
}

void make_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  for (std::filesystem::path part = path; error && part.has_relative_path(); part = part.parent_path()) {
    std::error_code no_link, absent;
    const std::string target = std::filesystem::read_symlink(part, no_link);
    check(static_cast<bool>(no_link) || std::filesystem::exists(part, absent),
          "{} is a symbolic link to {}, which doesn't exist; make that folder, or remove the link.", part.string(),
          target);
  }
  check(!error, "cannot make the folder {}: {}.", path, error.message());
  if (access(path.c_str(), W_OK) != 0) fail_on_file("write to", path);
}

void sync_folder(const std::string& path) {
  const OpenFile folder(path, O_RDONLY | O_DIRECTORY);
  // Some network file systems have no such operation, and no need of it.
  if (fsync(folder.descriptor()) != 0 && errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP)
    fail_on_file("write to", path);
}

}  // namespace weft::detail
