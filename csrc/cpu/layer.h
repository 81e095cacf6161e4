// A layer of the fused reconstruction. Activations are planes of [channel][block]: vector lanes
// are blocks and weights are broadcast, so everything between two products is element-wise.
// T is float, or Pair for 16-bit operands.

constexpr int kFloats = kLanes<float>;

// 16-bit activations stay within this. packing.py scales each row of weights so that, with it,
// no input can overflow the 32-bit sum.
constexpr float kQuantum = 8191;

template <class T>
constexpr int kPerWord = std::is_same_v<T, Pair> ? 2 : 1;

// Weights are in groups of outputs, in the order in which the micro-kernel reads them.
template <class T, int Taps, int Group>
struct Layer {
  static constexpr int kGroup = Group, kTaps = Taps;

  // Takes its weights from the front of `packed`.
  Layer(const float*& packed, int outputs, int channels)
      : groups(outputs / Group),
        words(channels / kPerWord<T>),
        weight(reinterpret_cast<const T*>(packed)),
        scale(packed + outputs * Taps * words),
        bias(scale + outputs) {
    packed = bias + outputs;
  }

  // Adds one tap of one group to `sums`. `in` points into the first of planes that are Plane apart.
  template <int Plane, class Sums>
  CFA_INLINE void add_tap(int group, int tap, const T* in, Sums& sums) const {
    const T* next = weight + (group * Taps + tap) * words * Group;
    const T* end = next + words * Group;
    do {
      __builtin_prefetch(next + 512);
      sums.add(next, 1, in, kFloats);
      next += Group, in += Plane;
    } while (next != end);
  }

  int groups, words;
  const T* weight;  // (groups, Taps, words, Group)
  const float *scale, *bias;
};

CFA_INLINE Vector<float> relu(Vector<float> v) { return v > 0 ? v : 0; }

// Winograd's F(2, 3) on four inputs, in place.
template <class V>
CFA_INLINE void winograd_input(V& a, V& b, V& c, V& d) {
  const V second = b;
  a -= c, d = second - d, b += c, c -= second;
}

// Its two outputs, from its four terms.
template <class Term, class V>
CFA_INLINE void winograd_output(Term term, V& first, V& second) {
  const V b = term(1), c = term(2);
  first = term(0) + b + c, second = b - c - term(3);
}

// A layer's input. As pairs, a block's values are multiples of its unit.
template <class T, int Channels, int Plane>
struct Input {
  T planes[Channels / kPerWord<T>][Plane];
  float unit[Plane];
};

// Rounds two values that fit 16 bits to a pair.
CFA_INLINE Pair pair_of(float low, float high) {
  return Pair((bits_as<uint32_t>(low + kRound) & 0xffff) | bits_as<uint32_t>(high + kRound) << 16);
}

// Takes `count` planes that are not negative. A window needs one unit for all its blocks: `shared`.
template <class T, int Channels, int Plane>
CFA_INLINE void take(const float (&values)[Channels][Plane], Input<T, Channels, Plane>& in,
                     int count = Channels, bool shared = false) {
  if constexpr (kPerWord<T> == 1) {
    memcpy(in.planes, values, count * sizeof values[0]);
  } else {
    for (int i = 0; i < Plane; i += kFloats) {
      Vector<float> most[4] = {};
      for (int c = 0; c < count; c += 4) {
        CFA_UNROLL for (int j = 0; j < 4; ++j) {
          const Vector<float> v = load(values[c + j] + i);
          most[j] = most[j] > v ? most[j] : v;
        }
      }
      CFA_UNROLL for (int j = 1; j < 4; ++j) most[0] = most[0] > most[j] ? most[0] : most[j];
      store(in.unit + i, most[0] * (1 / kQuantum) + 1e-30f);
    }
    if (shared) std::fill_n(in.unit, Plane, *std::max_element(in.unit, in.unit + Plane));
    float inverse[Plane];
    CFA_SIMD for (int i = 0; i < Plane; ++i) inverse[i] = 1 / in.unit[i];
    for (int c = 0; c < count / 2; ++c) {
      CFA_SIMD for (int i = 0; i < Plane; ++i) {
        in.planes[c][i] = pair_of(values[2 * c][i] * inverse[i], values[2 * c + 1][i] * inverse[i]);
      }
    }
  }
}

// Runs the layer on the first Length blocks. With four taps it is a 2x2 convolution over lines
// that are Pitch apart.
template <int Length, int Vectors, bool Relu, int Pitch = 0, class Layer, class T, int Channels,
          int Plane, int Outputs>
CFA_INLINE void convolve(const Layer layer, const Input<T, Channels, Plane>& in,
                         float (&out)[Outputs][Plane]) {
  static_assert(Length % (Vectors * kFloats) == 0 && Length + (Pitch ? Pitch + 1 : 0) <= Plane);
  for (int group = 0; group < layer.groups; ++group)
    for (int block = 0; block < Length; block += Vectors * kFloats) {
      Sums<T, Layer::kGroup, Vectors> sums;
      for (int tap = 0; tap < Layer::kTaps; ++tap)
        layer.template add_tap<Plane>(group, tap, in.planes[0] + block + tap / 2 * Pitch + tap % 2,
                                      sums);
      CFA_UNROLL for (int r = 0; r < Layer::kGroup; ++r) {
        const int output = group * Layer::kGroup + r;
        const float scale = layer.scale[output], bias = layer.bias[output];
        CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
          Vector<float> y = __builtin_convertvector(sums.at[r][v], Vector<float>);
          if constexpr (kPerWord<T> == 2) y *= load(in.unit + block + v * kFloats);
          y = y * scale + bias;
          store(out[output] + block + v * kFloats, Relu ? relu(y) : y);
        }
      }
    }
}
