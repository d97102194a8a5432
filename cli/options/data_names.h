#pragma once

#include <string>
#include <vector>

// The words after --data may end in a weight, as in "code.bin:0.3", and those after --validation may start with a name,
// as in "code=held-out.bin". The shell can't expand a wildcard in such a word, so it is expanded here. A word that
// names an existing file is always just that file.

namespace weft::cli {

/// Files that are read as one stream.
struct FileSet {
  std::vector<std::string> files;
  double weight = 1;
  std::string name;                   ///< Empty unless the user gave one.
  std::vector<std::string> patterns;  ///< The absolute wildcards that found files. A resume expands them again.
};

/// A set for each word if they have weights, and otherwise one set of them all.
std::vector<FileSet> training_sets(const std::vector<std::string>& words);
/// A set for each name, and one of the files that have none.
std::vector<FileSet> validation_sets(const std::vector<std::string>& words);

/// A word that means the same from any working directory.
std::string absolute_training_word(const std::string& word);
std::string absolute_validation_word(const std::string& word);

}  // namespace weft::cli
