#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// A cheap handle to a file of any size, mapped read-only. It holds no descriptor, so thousands may be open.
class MappedFile {
 public:
  /// Part of the file, which counts as this process's memory only while the Window lives.
  class Window {
   public:
    Window(const Window&) = delete;
    Window& operator=(const Window&) = delete;
    ~Window();

    const std::byte* data() const { return bytes_.data(); }
    std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

   private:
    friend class MappedFile;
    Window(std::span<const std::byte> bytes, std::span<std::byte> to_release)
        : bytes_(bytes), to_release_(to_release) {}

    std::span<const std::byte> bytes_;
    std::span<std::byte> to_release_;
  };

  explicit MappedFile(std::string path);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Throws if the range lies outside the file, or the file has been cut short since it was opened.
  Window window(int64_t offset, int64_t bytes) const;
  /// The first `bytes`, or all of a shorter file.
  std::string head(int64_t bytes) const;

  /// Throws if the file has been written to or resized since it was opened. Call it after reading. Removing the file,
  /// or renaming another to its name, does no harm: the mapping keeps the contents.
  void check_unchanged() const;

  /// The little-endian number at `offset`.
  template <class Number>
  Number number_at(int64_t offset) const {
    Number value;
    __builtin_memcpy(&value, window(offset, sizeof value).data(), sizeof value);
    return value;
  }

 private:
  std::string path_;
  std::shared_ptr<std::byte> mapping_;
  int64_t size_ = 0;
  uint64_t inode_ = 0;
  int64_t written_at_ = 0;  ///< In nanoseconds.
};

/// An open file descriptor, closed at the end of its scope.
class OpenFile {
 public:
  /// `flags` are those of open(2).
  OpenFile(const std::string& path, int flags);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

/// A file that appears at its path whole or not at all. Until `commit`, whatever is at that path stays as it is.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();

  void write(int64_t offset, std::span<const std::byte> bytes);
  /// Returns once the contents are on the disk.
  void sync() const;
  /// Syncs the contents, then gives them their name. `sync_folder` makes the name durable.
  void commit();

 private:
  std::string path_;
  std::string temporary_;
  OpenFile file_;
  int64_t bytes_since_flush_ = 0;
  bool committed_ = false;
};

/// Refuses a file of more than `limit` bytes.
std::string read_file(const std::string& path, int64_t limit);
/// Through an OutputFile.
void write_file(const std::string& path, std::string_view contents);

bool is_file(const std::string& path);
/// `is_file` for one that another host may just have made. An NFS client remembers for up to a minute that a name was
/// absent, unless its folder is opened again, so this opens each folder on the way.
bool has_appeared(const std::string& path);
bool is_folder(const std::string& path);
/// Whether `name`, which came from a file, can only mean an entry of the folder that it is looked up in.
bool is_plain_name(std::string_view name);
/// The same for a path that may lead into subfolders.
bool is_inner_path(std::string_view path);
/// The absolute path, with no symbolic link, dot or final slash in it. It need not exist.
std::string resolved_path(const std::string& path);
/// The names of the folder's entries, in no order.
std::vector<std::string> list_folder(const std::string& path);
/// Removes a file, or a folder with all that it holds, if it exists.
void remove_path(const std::string& path);
void rename_path(const std::string& from, const std::string& to);
/// Makes the folder and its parents where they are missing, and checks that it can be written to.
void make_folder(const std::string& path);
/// Makes the creation, renaming and removal of the folder's entries durable.
void sync_folder(const std::string& path);

/// Throws "cannot `action` `path`", with the reason that errno gives.
[[noreturn]] void fail_on_file(std::string_view action, const std::string& path);

}  // namespace weft::detail
