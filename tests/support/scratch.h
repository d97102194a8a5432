#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "weft/train/io/file.h"

namespace weft::testing {

using namespace detail;

/// A new folder, removed with all that it holds at the end of its scope.
class Scratch {
 public:
  Scratch() : path_(::testing::TempDir() + "weft-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) fail_on_file("make", path_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { remove_path(path_); }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  /// Returns the file's path.
  std::string write(const std::string& name, const std::string& contents) const {
    std::ofstream(*this / name, std::ios::binary) << contents;
    return *this / name;
  }

 private:
  std::string path_;
};

template <class Number>
std::string bytes_of(const std::vector<Number>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number)};
}

inline std::string contents_of(const std::string& path) { return read_file(path, INT32_MAX); }

}  // namespace weft::testing
