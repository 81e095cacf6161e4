// Cuts, flips, filters and noises training patches, one thread to a pixel.
#include "../sampling.h"
#include "common.cuh"

namespace cfa {
namespace {

__global__ void patches_kernel(Patches p) {
  const int64_t area = p.height * p.width, index = thread_index() / area, i = thread_index() % area;
  if (index >= p.batch) return;
  const Patch patch(p, index);
  const int64_t y = i / p.width, x = i % p.width;
  float* scene = p.scene + index * p.channels * area + i;
  float* light = p.light + index * p.filter_count * area + i;
  float grey = 0;
  for (int64_t c = 0; patch.valid && c < p.channels; ++c) grey += patch.stored(p, c, y, x);
  grey /= p.channels;
  for (int64_t c = 0; c < p.channels; ++c)
    scene[c * area] =
        patch.valid ? patch.jittered(patch.stored(p, c, y, x), grey, patch.gain(p, c)) : NAN;
  for (int64_t f = 0; f < p.filter_count; ++f) {
    float sum = 0;
    for (int64_t c = 0; c < p.channels; ++c) sum += p.filters[f * p.channels + c] * scene[c * area];
    light[f * area] = patch.valid ? patch.noisy(sum, uint32_t(f * area + i)) : NAN;
  }
}

}  // namespace

void launch(const Patches& p, Stream stream) {
  launch_threads(patches_kernel, p.batch * p.height * p.width, stream, p);
}

}  // namespace cfa
