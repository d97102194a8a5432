#include "weft/cli/loss_plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace weft::cli {
namespace {

constexpr int kLines = 8, kDotsDown = 4 * kLines;

struct Point {
  int x = 0;
  double loss = 0;
};

/// Characters of 2 by 4 dots, each dot a bit of the code point past U+2800.
class Canvas {
 public:
  explicit Canvas(int dots_across) : width_(dots_across / 2), cells_(kLines * width_) {}

  void set(int x, int y) {
    constexpr uint8_t kBits[4][2] = {{0x01, 0x08}, {0x02, 0x10}, {0x04, 0x20}, {0x40, 0x80}};
    cells_[y / 4 * width_ + x / 2] |= kBits[y % 4][x % 2];
  }

  std::string line(int index) const {
    std::string text;
    for (const uint8_t dots : std::span(cells_).subspan(index * width_, width_)) {
      text += dots == 0
                  ? " "
                  : std::string{'\xe2', static_cast<char>(0xa0 | dots >> 6), static_cast<char>(0x80 | (dots & 0x3f))};
    }
    return text.substr(0, text.find_last_not_of(' ') + 1);
  }

 private:
  int width_;
  std::vector<uint8_t> cells_;
};

}  // namespace

void LossPlot::add(int64_t step, double loss) {
  if (!std::isfinite(loss)) return;
  Column& column = columns_.at((step - steps_.begin) * (kDotsAcross - 1) / std::max<int64_t>(steps_.size() - 1, 1));
  column.sum += loss;
  ++column.count;
}

std::string LossPlot::draw() const {
  std::vector<Point> points;
  for (int x = 0; x < kDotsAcross; ++x) {
    if (columns_[x].count > 0) points.push_back({x, columns_[x].sum / static_cast<double>(columns_[x].count)});
  }
  if (points.size() < 2) return {};
  const double low = std::ranges::min(points, {}, &Point::loss).loss,
               high = std::ranges::max(points, {}, &Point::loss).loss;
  const auto depth = [&](double loss) { return high > low ? (high - loss) / (high - low) * (kDotsDown - 1) : 0; };

  Canvas canvas(kDotsAcross);
  for (size_t i = 1; i < points.size(); ++i) {
    const Point &from = points[i - 1], &to = points[i];
    const int dots = std::max(to.x - from.x, kDotsDown);
    for (int dot = 0; dot <= dots; ++dot) {
      const double part = static_cast<double>(dot) / dots;
      canvas.set(static_cast<int>(std::lround(std::lerp(from.x, to.x, part))),
                 static_cast<int>(std::lround(depth(std::lerp(from.loss, to.loss, part)))));
    }
  }

  std::string text;
  for (int line = 0; line < kLines; ++line) {
    const std::string label = line == 0                ? fmt::format("{:.4g}", high)
                              : line == kLines - 1     ? fmt::format("{:.4g}", low)
                              : line == kLines / 2 - 1 ? "loss"
                                                       : "";
    text += fmt::format("{:>9} │{}\n", label, canvas.line(line));
  }
  return text + fmt::format("{:11}step {:<25}{:>30}", "", steps_.begin, steps_.end - 1);
}

}  // namespace weft::cli
