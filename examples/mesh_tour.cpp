// A tour of the mesh and of DTensors on four fake devices. Outside a recording each op runs at once.

#include <weft/weft.h>

#include <iostream>
#include <numeric>

namespace {

using weft::DTensor, weft::Partial, weft::Placement, weft::Replicate, weft::Shard;

void show(const char* title, const DTensor& tensor) {
  if (tensor.mesh().rank() == 0) std::cout << title << ": " << tensor << '\n' << weft::draw_sharding(tensor) << '\n';
}

DTensor counting(const weft::DeviceMesh& mesh, const weft::Shape& shape, const std::vector<Placement>& placements) {
  std::vector<float> values(weft::product(shape));
  std::iota(values.begin(), values.end(), 0);
  return weft::distribute_tensor(weft::Tensor::from_values(mesh.device(), shape, values), mesh, placements);
}

// Every rank runs this, with its own handle to the mesh.
void tour(const weft::DeviceMesh& mesh) {
  // A slice is the ranks that differ from this one only along an axis.
  const weft::DeviceMesh dp = mesh["dp"], tp = mesh["tp"];
  weft::check(mesh.rank() == dp.rank() * tp.size() + tp.rank(), "ranks should be numbered row by row.");

  // A placement for each axis. Nothing has to divide.
  const DTensor x = counting(mesh, {5, 4}, {Shard{0}, Shard{1}});
  show("Rows over dp, columns over tp", x);
  weft::check(x.to_local().shape() == weft::Shape{dp.rank() == 0 ? 3 : 2, 2}, "5 rows should be split as 3 and 2.");

  // redistribute picks the collective: here an all-gather over tp, and next an all-to-all.
  show("Replicated over tp", x.redistribute(tp, {Replicate{}}));
  show("Rows over both", x.redistribute(mesh, {Shard{0}, Shard{0}}));

  // An op follows its inputs. Here the inner dimension is split over tp, so each rank has a term of the product.
  const DTensor w = counting(tp, {4, 2}, {Shard{0}}).detach(true);
  const DTensor y = weft::matmul(x, w);
  show("x w", y);
  weft::check(y.placement("tp") == Placement{Partial{}}, "the product should be partial over tp.");
  weft::check(y.full_tensor().values()[0] == 0 * 0 + 1 * 2 + 2 * 4 + 3 * 6, "the terms should add up.");

  // Backward needs no rules of its own: w met only this rank's rows of x, so its gradient is summed over dp.
  weft::sum(y).backward();
  const DTensor grad = w.grad();
  show("The gradient of w", grad);
  weft::check(grad.full_tensor().values()[0] == 0 + 4 + 8 + 12 + 16, "the gradient should sum a column of x.");

  // What each rank has already becomes one tensor without a copy.
  const std::vector mine{static_cast<float>(mesh.rank())};
  const DTensor ranks =
      DTensor::from_local(weft::Tensor::from_values(mesh.device(), {1}, mine), mesh, {Shard{}, Shard{}});
  show("From local tensors", ranks);
  weft::check(weft::mean(ranks).item() == 1.5F, "the mean of the ranks should be 1.5.");
}

}  // namespace

int main() try { weft::launch({{"dp", 2}, {"tp", 2}}, tour); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
