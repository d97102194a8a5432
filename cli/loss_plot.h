#pragma once

#include <array>
#include <string>

#include "weft/runtime/shape.h"

namespace weft::cli {

/// The loss over a run, drawn in braille dots. It holds a mean for each column of dots, however long the run is.
class LossPlot {
 public:
  explicit LossPlot(Range steps) : steps_(steps) {}

  /// `step` lies in the range. A loss that isn't finite is left out.
  void add(int64_t step, double loss);
  /// Lines of under 72 characters, with no line end after the last; empty unless two columns have a loss.
  std::string draw() const;

 private:
  static constexpr int kDotsAcross = 120;

  struct Column {
    double sum = 0;
    int64_t count = 0;
  };

  Range steps_;
  std::array<Column, kDotsAcross> columns_{};
};

}  // namespace weft::cli
