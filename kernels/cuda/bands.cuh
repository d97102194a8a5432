#pragma once

#include "weft/kernels/cuda/launch.cuh"

namespace weft::detail::cuda {

struct TilePlace {
  unsigned down;
  unsigned across;
};

/// Numbers the tiles of a product so that neighbours walk down a band of a few, and so share their operands in L2.
__device__ inline TilePlace place_in_bands(unsigned index, unsigned tiles_down, unsigned tiles_across) {
  const unsigned full_height = least(tiles_down, 8U);
  const unsigned band_top = index / (tiles_across * full_height) * full_height;
  const unsigned in_band = index % (tiles_across * full_height);
  const unsigned height = least(tiles_down - band_top, full_height);
  return {band_top + in_band % height, in_band / height};
}

}  // namespace weft::detail::cuda
