// The sensor layer. The selection is repeated across one band, which makes each band a flat loop.

template <class T>
std::vector<T> band_selection(const MosaicShape& s, double alpha, const T* logits, T* selection) {
  for (int64_t site = 0; site < sites(s); ++site) select_site(s, alpha, logits, selection, site);
  std::vector<T> band(s.channels * band_size(s));
  T* to = band.data();
  for (int64_t c = 0; c < s.channels; ++c)
    for (int64_t y = 0; y < lesser(s.tile_height, s.height); ++y)
      for (int64_t x = 0; x < s.width; x += s.tile_width)
        to = std::copy_n(selection + c * sites(s) + y * s.tile_width,
                         lesser(s.tile_width, s.width - x), to);
  return band;
}

struct Band {
  int64_t plane, in_mosaic, in_image, size;

  Band(const MosaicShape& s, int64_t index) : plane(s.height * s.width) {
    const int64_t image = index / bands(s), start = index % bands(s) * band_size(s);
    in_mosaic = image * plane + start;
    in_image = image * s.channels * plane + start;
    size = lesser(band_size(s), plane - start);
  }
};

template <class T>
void run(const MosaicForward<T>& p) {
  const MosaicShape& s = p.shape;
  const std::vector<T> selection = band_selection(s, p.alpha, p.logits, p.selection);
  const int64_t stride = band_size(s), channels = s.channels;
  parallel(s.batch * bands(s), grain_for(stride), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Band band(s, index);
      const T *x = p.x + band.in_image, *weights = selection.data();
      T* out = p.out + band.in_mosaic;
      int64_t i = 0;
      for (; i + kLanes<T> <= band.size; i += kLanes<T>) {
        Vector<T> sum = {};
        for (int64_t c = 0; c < channels; ++c)
          sum += load(weights + c * stride + i) * load(x + c * band.plane + i);
        store(out + i, sum);
      }
      for (; i < band.size; ++i) {
        out[i] = 0;
        for (int64_t c = 0; c < channels; ++c)
          out[i] += weights[c * stride + i] * x[c * band.plane + i];
      }
    }
  });
}

template <class T>
void run(const MosaicBackward<T>& p) {
  const MosaicShape& s = p.shape;
  const std::vector<T> selection = band_selection(s, p.alpha, p.logits, p.selection);
  const int64_t stride = band_size(s), count = s.batch * bands(s), part_size = selection.size();
  std::vector<double> by_site(p.partial ? p.parts * s.channels * sites(s) : 0);
  share_tasks(p.parts, [&](int64_t part) {
    T* partial = p.partial ? p.partial + part * part_size : nullptr;
    if (partial) std::fill_n(partial, part_size, T(0));
    for (int64_t index = count * part / p.parts; index < count * (part + 1) / p.parts; ++index) {
      const Band band(s, index);
      const T* grad = p.grad + band.in_mosaic;
      for (int64_t c = 0; c < s.channels; ++c) {
        const int64_t at = band.in_image + c * band.plane;
        if (p.grad_x) {
          const T* weights = selection.data() + c * stride;
          T* grad_x = p.grad_x + at;
          CFA_SIMD for (int64_t i = 0; i < band.size; ++i) grad_x[i] = grad[i] * weights[i];
        }
        if (partial) {
          const T* x = p.x + at;
          T* sums = partial + c * stride;
          CFA_SIMD for (int64_t i = 0; i < band.size; ++i) sums[i] += grad[i] * x[i];
        }
      }
    }
    for (int64_t c = 0; partial && c < s.channels; ++c)
      for (int64_t y = 0; y < stride / s.width; ++y) {
        double* row = &by_site[(part * s.channels + c) * sites(s) + y * s.tile_width];
        for (int64_t x = 0; x < s.width; x += s.tile_width)
          for (int64_t i = 0; i < lesser(s.tile_width, s.width - x); ++i) row[i] += *partial++;
      }
  });
  if (!p.grad_logits) return;
  const int64_t size = s.channels * sites(s);
  for (int64_t i = size; i < p.parts * size; ++i) by_site[i % size] += by_site[i];
  std::copy_n(by_site.begin(), size, p.grad_logits);
  for (int64_t site = 0; site < sites(s); ++site)
    select_site_backward(s, p.alpha, p.selection, p.grad_logits, site);
}
