// The sensor layer. A thread keeps one place in the band and steps from band to band, so its
// selection stays in registers and the gradient of the logits needs no atomics.
#include "common.cuh"

namespace cfa {
namespace {

constexpr int kGroup = 4;  // channels that a thread has in flight together

template <class T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  T at[Width];
};

// A thread's place: Width pixels of every `parts`-th band.
template <class T, int Width>
struct Walker {
  using Values = Pack<T, Width>;
  const MosaicShape s;
  const int64_t parts, plane, part, offset;

  CFA_DEVICE Walker(const MosaicShape& shape, int64_t part_count)
      : s(shape),
        parts(part_count),
        plane(s.height * s.width),
        part(thread_index() * Width / band_size(s)),
        offset(thread_index() * Width % band_size(s)) {}

  CFA_DEVICE void load_selection(const T* selection, int64_t first, Values (&to)[kGroup]) const {
    const T* row = selection + offset / s.width * s.tile_width;
    int64_t column = offset % s.width % s.tile_width;
    CFA_UNROLL for (int i = 0; i < Width; ++i) {
      CFA_UNROLL for (int c = 0; c < kGroup; ++c) {
        to[c].at[i] = first + c < s.channels ? row[(first + c) * sites(s) + column] : 0;
      }
      column = column + 1 == s.tile_width ? 0 : column + 1;
    }
  }

  // Calls body(index in the mosaic, index in channel 0 of the image).
  template <class Body>
  CFA_DEVICE void each_band(Body body) const {
    const int64_t count = bands(s), image_step = parts / count, band_step = parts % count;
    for (int64_t image = part / count, band = part % count; image < s.batch;) {
      const int64_t pixel = band * band_size(s) + offset;
      if (pixel < plane) body(image * plane + pixel, image * s.channels * plane + pixel);
      image += image_step, band += band_step;
      if (band >= count) ++image, band -= count;
    }
  }

  static CFA_DEVICE Values load(const T* from) { return *reinterpret_cast<const Values*>(from); }
  static CFA_DEVICE void store(T* to, Values v) { *reinterpret_cast<Values*>(to) = v; }

  CFA_DEVICE void load_group(const T* x, int64_t first, Values (&to)[kGroup]) const {
    CFA_UNROLL for (int c = 0; c < kGroup; ++c) {
      to[c] = first + c < s.channels ? load(x + (first + c) * plane) : Values{};
    }
  }
};

template <class T>
__global__ void selection_kernel(MosaicShape s, double alpha, const T* logits, T* selection) {
  if (thread_index() < sites(s)) select_site(s, alpha, logits, selection, thread_index());
}

template <class T, int Width>
__global__ void forward_kernel(MosaicForward<T> p, int64_t parts) {
  const Walker<T, Width> w(p.shape, parts);
  if (w.part >= parts) return;
  for (int64_t first = 0; first < w.s.channels; first += kGroup) {
    Pack<T, Width> selection[kGroup];
    w.load_selection(p.selection, first, selection);
    w.each_band([&](int64_t in_mosaic, int64_t in_image) {
      Pack<T, Width> x[kGroup], sum = first ? w.load(p.out + in_mosaic) : Pack<T, Width>{};
      w.load_group(p.x + in_image, first, x);
      CFA_UNROLL for (int c = 0; c < kGroup; ++c) {
        CFA_UNROLL for (int i = 0; i < Width; ++i) sum.at[i] += selection[c].at[i] * x[c].at[i];
      }
      w.store(p.out + in_mosaic, sum);
    });
  }
}

template <class T, int Width>
__global__ void backward_kernel(MosaicBackward<T> p) {
  const Walker<T, Width> w(p.shape, p.parts);
  if (w.part >= p.parts) return;
  for (int64_t first = 0; first < w.s.channels; first += kGroup) {
    Pack<T, Width> selection[kGroup], sums[kGroup] = {};
    w.load_selection(p.selection, first, selection);
    w.each_band([&](int64_t in_mosaic, int64_t in_image) {
      const Pack<T, Width> grad = w.load(p.grad + in_mosaic);
      Pack<T, Width> x[kGroup] = {};
      if (p.partial) w.load_group(p.x + in_image, first, x);
      CFA_UNROLL for (int c = 0; c < kGroup; ++c) {
        Pack<T, Width> grad_x;
        CFA_UNROLL for (int i = 0; i < Width; ++i) {
          sums[c].at[i] += grad.at[i] * x[c].at[i];
          grad_x.at[i] = grad.at[i] * selection[c].at[i];
        }
        if (p.grad_x && first + c < w.s.channels)
          w.store(p.grad_x + in_image + (first + c) * w.plane, grad_x);
      }
    });
    CFA_UNROLL for (int c = 0; c < kGroup; ++c) {
      if (p.partial && first + c < w.s.channels)
        w.store(p.partial + (w.part * w.s.channels + first + c) * band_size(w.s) + w.offset,
                sums[c]);
    }
  }
}

// A block adds up the partial sums of one channel at one site.
template <class T>
__global__ void gather_kernel(MosaicBackward<T> p) {
  const MosaicShape& s = p.shape;
  const int64_t channel = blockIdx.x / sites(s), site = blockIdx.x % sites(s);
  const int64_t y = site / s.tile_width, x = site % s.tile_width;
  const int64_t repeats = y < s.height ? ceil_div(s.width - x, s.tile_width) : 0;
  double sum = 0;
  for (int64_t i = threadIdx.x; i < p.parts * repeats; i += kThreads)
    sum += p.partial[(i / repeats * s.channels + channel) * band_size(s) + y * s.width + x +
                     i % repeats * s.tile_width];
  sum = group_sum<32>(sum);
  double* by_warp = reinterpret_cast<double*>(ptx::shared_memory());
  if (threadIdx.x % 32 == 0) ptx::store_shared(by_warp + threadIdx.x / 32, sum);
  ptx::sync_block();
  if (threadIdx.x) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) sum += ptx::load_shared<double>(by_warp + warp);
  p.grad_logits[blockIdx.x] = T(sum);
}

template <class T>
__global__ void logits_kernel(MosaicBackward<T> p) {
  if (thread_index() < sites(p.shape))
    select_site_backward(p.shape, p.alpha, p.selection, p.grad_logits, thread_index());
}

// Whether 16-byte accesses are aligned in every band and plane. Bands are whole rows.
template <class T>
bool packable(const MosaicShape& s, const T* a, const T* b) {
  return s.width * sizeof(T) % 16 == 0 &&
         (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0;
}

// As many parts as give each multiprocessor at most `threads` threads of four pixels.
int64_t parts_for(const MosaicShape& s, int64_t threads) {
  const int64_t fit = ptx::current_card().multiprocessors * threads * 4 / band_size(s);
  return lesser(greater<int64_t>(fit, 1), s.batch * bands(s));
}

}  // namespace

// One wave of resident threads: more would only add partial sums to write and read.
int64_t mosaic_parts(const MosaicShape& s) { return parts_for(s, 512); }

template <class T>
void launch(const MosaicForward<T>& p, Stream stream) {
  constexpr int kWide = 16 / sizeof(T);
  const MosaicShape& s = p.shape;
  const int64_t parts = parts_for(s, 4096), pixels = parts * band_size(s);
  launch_threads(selection_kernel<T>, sites(s), stream, s, p.alpha, p.logits, p.selection);
  if (packable<T>(s, p.x, p.out))
    launch_threads(forward_kernel<T, kWide>, pixels / kWide, stream, p, parts);
  else
    launch_threads(forward_kernel<T, 1>, pixels, stream, p, parts);
}

template <class T>
void launch(const MosaicBackward<T>& p, Stream stream) {
  constexpr int kWide = 16 / sizeof(T);
  const MosaicShape& s = p.shape;
  const int64_t pixels = p.parts * band_size(s);
  launch_threads(selection_kernel<T>, sites(s), stream, s, p.alpha, p.logits, p.selection);
  if (packable(s, p.x, p.grad))
    launch_threads(backward_kernel<T, kWide>, pixels / kWide, stream, p);
  else
    launch_threads(backward_kernel<T, 1>, pixels, stream, p);
  if (!p.grad_logits) return;
  ptx::launch(gather_kernel<T>, s.channels * sites(s), kThreads, kThreads / 32 * sizeof(double),
              stream, p);
  launch_threads(logits_kernel<T>, sites(s), stream, p);
}

template void launch(const MosaicForward<float>&, Stream);
template void launch(const MosaicForward<double>&, Stream);
template void launch(const MosaicBackward<float>&, Stream);
template void launch(const MosaicBackward<double>&, Stream);

}  // namespace cfa
