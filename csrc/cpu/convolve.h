// A 3x3 convolution of padded channels-last pictures and its weights' gradient, for training, as
// Winograd's F(4x4, 3x3): 36 products give 16 outputs, in place of 144.

constexpr int kWindows = Windows::kAtOnce;

// Terms are (kTerms, kWindows, channels), with a gap so that they fall into different cache sets.
CFA_INLINE int64_t term_stride(int64_t channels) { return kWindows * channels + 16; }

// The transpose of wide_output, from the four values at the front.
CFA_INLINE void wide_gradient(Vector<float> (&g)[6]) {
  const auto near_even = g[0] + kNear2 * g[2], near_odd = kNear * (g[1] + kNear2 * g[3]);
  const auto far_even = g[0] + kFar2 * g[2], far_odd = kFar * (g[1] + kFar2 * g[3]);
  g[5] = g[3], g[1] = near_even + near_odd, g[2] = near_even - near_odd;
  g[3] = far_even + far_odd, g[4] = far_even - far_odd;
}

// Points to the pixels of a square of Side around a window's 4x4 outputs, or to `outside`.
template <int Side, class T>
std::array<T*, Side * Side> square(const Windows& w, int64_t index, T* picture, int64_t channels,
                                   T* outside) {
  const int64_t across = ceil_div<int64_t>(w.width, 4), down = ceil_div<int64_t>(w.height, 4);
  const int64_t image = index / across / down, margin = (Side - 4) / 2;
  const int64_t top = index / across % down * 4 - margin, left = index % across * 4 - margin;
  std::array<T*, Side * Side> pixels;
  for (int64_t y = top, i = 0; y < top + Side; ++y)
    for (int64_t x = left; x < left + Side; ++x, ++i) {
      const bool inside = y >= 0 && y < w.height && x >= 0 && x < w.width;
      pixels[i] = inside ? picture + ((image * w.height + y) * w.width + x) * channels : outside;
    }
  return pixels;
}

// Transforms a square of From values a side along both axes, to one of To.
template <int From, int To, auto Transform, class Read, class Write>
CFA_INLINE void transform_square(int64_t channels, Read read, Write write) {
  for (int64_t c = 0; c < channels; c += kFloats) {
    Vector<float> half[To][6];
    CFA_UNROLL for (int j = 0; j < From; ++j) {
      Vector<float> column[6];
      CFA_UNROLL for (int i = 0; i < From; ++i) column[i] = load(read(i * From + j) + c);
      Transform(column);
      CFA_UNROLL for (int i = 0; i < To; ++i) half[i][j] = column[i];
    }
    CFA_UNROLL for (int i = 0; i < To; ++i) {
      Transform(half[i]);
      CFA_UNROLL for (int j = 0; j < To; ++j) write(i * To + j, c, half[i][j]);
    }
  }
}

// Of the windows that start at `first`.
template <int Side, auto Transform>
void find_terms(const Windows& w, int64_t first, int count, const float* picture, int64_t channels,
                float* terms) {
  static constexpr float kZeros[Windows::kMaxChannels] = {};
  for (int i = 0; i < count; ++i, terms += channels) {
    const auto pixels = square<Side>(w, first + i, picture, channels, kZeros);
    transform_square<Side, 6, Transform>(
        channels, [&](int at) { return pixels[at]; },
        [=](int t, int64_t c, Vector<float> v) {
          store(terms + t * term_stride(channels) + c, v);
        });
  }
}

// A matrix of any strides times a contiguous one; `rows` is a multiple of kBatch.
struct SmallProduct {
  int64_t rows, columns, depth, a_row, a_depth;

  template <int Vectors>
  CFA_INLINE void panel(const float* a, const float* b, float* out, bool add) const {
    for (int64_t m = 0; m < rows; m += kBatch, a += kBatch * a_row, out += kBatch * columns) {
      Sums<float, kBatch, Vectors> sums;
      if (add) sums.read(out, columns, kFloats);
      for (int64_t k = 0; k < depth; ++k)
        sums.add(a + k * a_depth, a_row, b + k * columns, kFloats);
      sums.write(out, columns, kFloats);
    }
  }

  void operator()(const float* a, const float* b, float* out, bool add) const {
    int64_t n = 0;
    for (; n + 3 * kFloats <= columns; n += 3 * kFloats) panel<3>(a, b + n, out + n, add);
    for (; n < columns; n += kFloats) panel<1>(a, b + n, out + n, add);
  }
};

inline void run(const Convolve& p) {
  const Windows& w = p.windows;
  const int64_t in = term_stride(w.inputs), out = term_stride(w.outputs);
  share_tasks(w.groups(), [&](int64_t task) {
    const auto [terms, sums, spare] =
        thread_buffers<3>({Windows::kTerms * in, Windows::kTerms * out, w.outputs});
    const int64_t first = task * kWindows, count = lesser<int64_t>(kWindows, w.count() - first);
    const int64_t rows = round_up(int(count), kBatch);
    find_terms<6, wide_input>(w, first, count, p.x, w.inputs, terms);
    const SmallProduct multiply{rows, w.outputs, w.inputs, w.inputs, 1};
    for (int t = 0; t < Windows::kTerms; ++t)
      multiply(terms + t * in, p.weight + t * w.inputs * w.outputs, sums + t * out, false);
    const float *from = sums, *bias = p.bias;
    for (int i = 0; i < count; ++i, from += w.outputs) {
      const auto pixels = square<4>(w, first + i, p.out, w.outputs, spare);
      transform_square<6, 4, wide_output>(
          w.outputs, [=](int term) { return from + term * out; },
          [&](int at, int64_t c, Vector<float> v) { store(pixels[at] + c, v + load(bias + c)); });
    }
  });
}

inline void run(const ConvolveGradient& p) {
  const Windows& w = p.windows;
  const int64_t in = term_stride(w.inputs), out = term_stride(w.outputs);
  share_tasks(p.parts, [&](int64_t part) {
    const auto [terms, grads] = thread_buffers<2>({Windows::kTerms * in, Windows::kTerms * out});
    const int64_t begin = w.count() * part / p.parts, end = w.count() * (part + 1) / p.parts;
    for (int64_t first = begin; first < end; first += kWindows) {
      const int64_t count = lesser<int64_t>(kWindows, end - first);
      find_terms<6, wide_input>(w, first, count, p.x, w.inputs, terms);
      find_terms<4, wide_gradient>(w, first, count, p.grad, w.outputs, grads);
      const SmallProduct multiply{w.inputs, w.outputs, count, 1, w.inputs};
      for (int t = 0; t < Windows::kTerms; ++t)
        multiply(terms + t * in, grads + t * out,
                 p.partial + (part * Windows::kTerms + t) * w.inputs * w.outputs, first > begin);
    }
  });
}
