// 3x3 convolutions over channels-last lines, as Winograd's F(2x4, 3x3): 24 products give 2x4
// outputs, in place of 72. Vector lanes are channels. T is float, or Pair for 16-bit operands.

constexpr int kBatch = kVectors == 4 ? 8 : 4;  // rows of the micro-kernel, which is 3 vectors wide

template <int Rows, int Vectors, class T>
CFA_INLINE void multiply_part(const T* a, int depth, const T* weight, int panel, float* out,
                              int outputs) {
  Sums<T, Rows, Vectors> sums;
  for (int k = 0; k < depth; ++k, weight += panel) sums.add(a + k, depth, weight, kFloats);
  CFA_UNROLL for (int r = 0; r < Rows; ++r) {
    CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
      store(out + r * outputs + v * kFloats, __builtin_convertvector(sums.at[r][v], Vector<float>));
    }
  }
}

// (Rows, depth) times a matrix that is stored as panels of up to kPanel outputs.
template <int Rows, class T>
CFA_INLINE void multiply_batch(const T* a, int depth, const T* weight, int outputs, float* out) {
  for (int first = 0; first < outputs; first += conv::kPanel, weight += depth * conv::kPanel) {
    const int panel = lesser(conv::kPanel, outputs - first);
    int i = 0;
    for (; i + 3 * kFloats <= panel; i += 3 * kFloats)
      multiply_part<Rows, 3>(a, depth, weight + i, panel, out + first + i, outputs);
    for (; i < panel; i += kFloats)
      multiply_part<Rows, 1>(a, depth, weight + i, panel, out + first + i, outputs);
  }
}

// The last four lines of a layer's input.
struct Ring {
  float* data;
  int channels, length;

  float* operator()(int y, int x) const { return data + (int64_t(y % 4) * length + x) * channels; }
};

// F(4, 3) at the points 0, +-kNear, +-kFar and infinity, which round far less than 1 and 2 do.
constexpr float kNear = 2.f / 3, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
constexpr float kGrowth = 2 * (1 + kFar2) * (1 + kNear);  // the largest term, of inputs of size 1

CFA_INLINE void wide_input(Vector<float> (&d)[6]) {
  const auto near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
  const auto far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
  d[0] += near_even - kNear2 * d[2], d[5] += d[1] - (kNear2 + kFar2) * d[3];
  d[1] = near_even + kNear * near_odd, d[2] = near_even - kNear * near_odd;
  d[3] = far_even + kFar * far_odd, d[4] = far_even - kFar * far_odd;
}

// Leaves the four outputs at the front.
CFA_INLINE void wide_output(Vector<float> (&m)[6]) {
  const auto near_even = m[1] + m[2], near_odd = m[1] - m[2];
  const auto far_even = m[3] + m[4], far_odd = m[3] - m[4];
  m[0] += near_even + far_even, m[1] = kNear * near_odd + kFar * far_odd;
  m[2] = kNear2 * near_even + kFar2 * far_even;
  m[3] = kNear2 * kNear * near_odd + (kFar2 * kFar * far_odd + m[5]);
}

template <class T>
class Convolution {
 public:
  Convolution(const float* packed, int inputs, int outputs)
      : words_(inputs / kPerWord<T>),
        outputs_(outputs),
        weight_(reinterpret_cast<const T*>(packed)),
        scale_(packed + conv::kTerms * words_ * outputs),
        bias_(scale_ + outputs) {}

  const float* end() const { return bias_ + outputs_; }

  static int64_t scratch_size(int channels) { return 2 * conv::kTerms * kBatch * channels; }

  // Makes `width` pixels of lines y and y + 1 of `out` from four lines of `in`, without padding.
  // `skip`, if any, is what came in two layers earlier. Up to three further pixels are
  // written, and mean nothing.
  void run(Ring in, Ring out, const Ring* skip, bool rectify, int y, int width,
           float* scratch) const {
    T* terms = reinterpret_cast<T*>(scratch);
    float* sums = scratch + conv::kTerms * kBatch * words_;
    for (int line = 0; line < 4; ++line)  // a last window's spare inputs would spoil its rounding
      std::fill(in(line, width + 2), in(line, round_up(width, 4) + 2), 0.f);
    for (int x = 0; x < width; x += 4 * kBatch) {
      const int count = lesser(kBatch, ceil_div(width - x, 4));
      float units[kBatch];
      for (int i = 0; i < count; ++i) units[i] = find_unit(in, x + 4 * i);
      for (int i = 0; i < count; ++i)
        transform_window(in, y, x + 4 * i, 1 / units[i], terms + i * words_);
      if (count > kBatch / 2)
        multiply_terms<kBatch>(terms, sums);
      else
        multiply_terms<kBatch / 2>(terms, sums);
      for (int i = 0; i < count; ++i)
        finish_window(sums + i * outputs_, units[i], out, skip, rectify, y, x + 4 * i);
    }
  }

 private:
  // With this unit, a window's terms stay within 2 kQuantum.
  static CFA_INLINE float find_unit(Ring in, int x) {
    if constexpr (kPerWord<T> == 1) return 1;
    const float *a = in(0, x), *b = in(1, x), *c = in(2, x), *d = in(3, x);
    const auto larger = [](auto u, auto v) { return u > v ? u : v; };
    Vector<int32_t> lanes = {};  // as bits, which order like the magnitudes
    for (int i = 0; i < 6 * in.channels; i += kFloats) {
      const auto size = [&](const float* v) { return Vector<int32_t>(load(v + i)) & INT32_MAX; };
      lanes = larger(lanes, larger(larger(size(a), size(b)), larger(size(c), size(d))));
    }
    int32_t most = 0;
    for (int i = 0; i < kFloats; ++i) most = greater(most, lanes[i]);
    return bits_as<float>(most) * (kGrowth / (2 * kQuantum)) + 1e-20f;
  }

  CFA_INLINE void transform_window(Ring in, int y, int x, float inverse, T* terms) const {
    const float* lines[4] = {in(y, x), in(y + 1, x), in(y + 2, x), in(y + 3, x)};
    const int64_t channels = in.channels, stride = kBatch * words_;
    for (int c = 0; c < channels; c += kFloats) {
      Vector<float> d[4][6];
      CFA_UNROLL for (int j = 0; j < 6; ++j) {
        CFA_UNROLL for (int i = 0; i < 4; ++i) d[i][j] = load(lines[i] + j * channels + c);
        winograd_input(d[0][j], d[1][j], d[2][j], d[3][j]);
      }
      T* to = terms + c / kPerWord<T>;
      CFA_UNROLL for (int i = 0; i < 4; ++i) {
        wide_input(d[i]);
        CFA_UNROLL for (int j = 0; j < 6; ++j, to += stride) {
          if constexpr (kPerWord<T> == 1)
            store(to, d[i][j]);
          else
            store(to, __builtin_convertvector(Vector<uint32_t>(d[i][j] * inverse + kRound),
                                              Vector<uint16_t, kVectorBytes / 2>));
        }
      }
    }
  }

  template <int Rows>
  void multiply_terms(const T* terms, float* sums) const {
    const auto multiply = [&](auto words, auto outputs) {
      for (int term = 0; term < conv::kTerms; ++term)
        multiply_batch<Rows>(terms + term * kBatch * words, words, weight_ + term * words * outputs,
                             outputs, sums + term * kBatch * outputs);
    };
    // Known sizes save the short products a tenth of their time in addressing.
    using Outputs = std::integral_constant<int, conv::kPanel>;
    using Words = std::integral_constant<int, conv::kPanel / kPerWord<T>>;
    if (words_ == Words() && outputs_ == Outputs()) return multiply(Words(), Outputs());
    multiply(words_, outputs_);
  }

  CFA_INLINE void finish_window(const float* sums, float unit, Ring out, const Ring* skip,
                                bool rectify, int y, int x) const {
    const int64_t outputs = outputs_, stride = kBatch * outputs;
    float* to[2] = {out(y, x), out(y + 1, x)};
    const float* earlier[2] = {};
    if (skip) earlier[0] = (*skip)(y + 2, x + 2), earlier[1] = (*skip)(y + 3, x + 2);
    for (int c = 0; c < outputs; c += kFloats) {
      Vector<float> m[2][6];
      CFA_UNROLL for (int j = 0; j < 6; ++j) {
        winograd_output([&](int i) { return load(sums + (6 * i + j) * stride + c); }, m[0][j],
                        m[1][j]);
      }
      const Vector<float> scale = load(scale_ + c) * unit, bias = load(bias_ + c);
      CFA_UNROLL for (int i = 0; i < 2; ++i) {
        wide_output(m[i]);
        CFA_UNROLL for (int j = 0; j < 4; ++j) {
          Vector<float> value = m[i][j] * scale + bias;
          if (skip) value += load(earlier[i] + j * outputs + c);
          store(to[i] + j * outputs + c, rectify ? relu(value) : value);
        }
      }
    }
  }

  int words_, outputs_;
  const T* weight_;  // (terms, panels of (words, outputs))
  const float *scale_, *bias_;
};
