// The paper's decoder over whole frames. A thread takes a region of 4 x 16 blocks. Vector lanes
// are neighbouring blocks and weights are broadcast, so a window is just an offset into planes of
// [pixel of the block][block], and every step after the products is element-wise.

using namespace paper;

constexpr int kRegionRows = 4, kRegionColumns = 16, kRegionBlocks = kRegionRows * kRegionColumns;
constexpr int kPitch = kRegionColumns + 2, kSlots = (kRegionRows + 2) * kPitch;  // with the halo
constexpr int kLogPlane = 112, kPlane = 144;  // kSlots, rounded up for the loops that run over it
constexpr int kFloats = kLanes<float>;

// 16-bit activations stay within this. packing.py scales each row of weights so that, with it,
// no input can overflow the 32-bit sum.
constexpr float kQuantum = 8191;

// Weights are in groups of Rows outputs, in the order in which the micro-kernel reads them.
template <class T, int Outputs, int Inputs, int Rows>
struct Layer {
  static constexpr int kOutputs = Outputs, kGroup = Rows;
  static constexpr int kDepth = std::is_same_v<T, Pair> ? Inputs / 2 : Inputs;
  T weight[Outputs / Rows][kDepth][Rows];
  float scale[Outputs], bias[Outputs];
};

template <class T>
struct Weights {
  Layer<float, kFeatures, kPositions, 4> conv1;
  Layer<float, kFeatures, 4 * kFeatures, 4> conv2, conv3;
  Layer<float, kValues, kValues, kRows> mix;
  struct {
    Layer<T, kValues, 9 * kPositions, kRows> products;
    Layer<T, kValues, kFeatures, kRows> gates;
  } at[kPositions];
};

struct alignas(64) RegionScratch {
  float logs[kPositions][kLogPlane];
  Pair log_pairs[kPositions / 2][kLogPlane];
  float light[kPositions][kPlane], conv1[kFeatures][kPlane], conv2[kFeatures][kPlane];
  float features[kFeatures][kRegionBlocks], feature_unit[kRegionBlocks];
  Pair feature_pairs[kFeatures / 2][kRegionBlocks];
  float products[kValues][kRegionBlocks];
  float proposals[kValues][kRegionBlocks];
  float out[kColours][kPositions][kRegionBlocks];
};

// How a layer walks its planes: Lines lines of Length blocks, Pitch apart in the input and packed
// in the output, with a Taps x Taps window.
template <int Taps, int Lines, int Length, int Pitch>
struct Walk {
  static constexpr int kTaps = Taps, kLines = Lines, kLength = Length, kLinePitch = Pitch;
};

// Calls finish(output, block, vector) on every vector of the layer's scaled sums, before the bias.
template <class Walk, int Vectors, class Layer, class T, int Plane, class Finish>
CFA_INLINE void convolve(const Layer& layer, const T (*planes)[Plane], Finish finish) {
  constexpr int kTaps = Walk::kTaps, kChannels = Layer::kDepth / (kTaps * kTaps);
  constexpr int kGroup = Layer::kGroup;
  static_assert(Walk::kLines % Vectors == 0 && Walk::kLength % kFloats == 0);
  for (int group = 0; group < Layer::kOutputs / kGroup; ++group)
    for (int line = 0; line < Walk::kLines; line += Vectors)
      for (int x = 0; x < Walk::kLength; x += kFloats) {
        Sums<T, kGroup, Vectors> sums;
        const T* weight = layer.weight[group][0];
        for (int tap = 0; tap < kTaps * kTaps; ++tap) {
          const T* in = planes[0] + line * Walk::kLinePitch + x + tap / kTaps * kPitch + tap % kTaps;
          for (int c = 0; c < kChannels; ++c, weight += kGroup, in += Plane) {
            __builtin_prefetch(weight + 256);
            sums.add(weight, 1, in, Walk::kLinePitch);
          }
        }
        CFA_UNROLL for (int r = 0; r < kGroup; ++r) {
          CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
            const int output = group * kGroup + r;
            finish(output, (line + v) * Walk::kLength + x,
                   __builtin_convertvector(sums.at[r][v], Vector<float>) * layer.scale[output]);
          }
        }
      }
}

CFA_INLINE Vector<float> relu(Vector<float> v) { return v > 0 ? v : 0; }

// Rounds two values in [-kQuantum, kQuantum] to a pair.
CFA_INLINE Pair pair_of(float low, float high) {
  constexpr float kRound = 12582912.f;
  return Pair((bits_as<uint32_t>(low + kRound) & 0xffff) | bits_as<uint32_t>(high + kRound) << 16);
}

inline void load_region(const Reconstruct& p, Region region, RegionScratch& s) {
  int columns[kPitch * kBlock];
  for (int x = 0; x < kPitch * kBlock; ++x) columns[x] = source_pixel(p.x, region.left - kBlock + x);
  for (int y = 0; y < (kRegionRows + 2) * kBlock; ++y) {
    const int64_t row = region.image * p.y.size + source_pixel(p.y, region.top - kBlock + y);
    const float* line = p.mosaic + row * p.x.size;
    for (int x = 0; x < kPitch * kBlock; ++x)
      s.light[y % kBlock * kBlock + x % kBlock][y / kBlock * kPitch + x / kBlock] = line[columns[x]];
  }
  const float scale = p.scale, offset = p.offset;
  for (int pixel = 0; pixel < kPositions; ++pixel) {
    CFA_SIMD for (int i = 0; i < kLogPlane; ++i) {
      s.light[pixel][i] = i < kSlots ? saturate(s.light[pixel][i] * scale) : 0;
      s.logs[pixel][i] = logarithm(s.light[pixel][i] + offset);
    }
  }
}

inline void find_features(const auto& w, RegionScratch& s) {
  const auto into = [](const auto& layer, auto* planes) {
    return [&layer, planes](int f, int block, Vector<float> v) {
      store(planes[f] + block, relu(v + layer.bias[f]));
    };
  };
  // The first two layers also cover the halo, so they run over the planes as flat arrays.
  convolve<Walk<1, 9, 16, 16>, 3>(w.conv1, s.light, into(w.conv1, s.conv1));
  convolve<Walk<2, 6, 16, 16>, 3>(w.conv2, s.conv1, into(w.conv2, s.conv2));
  convolve<Walk<2, kRegionRows, kRegionColumns, kPitch>, kVectors>(w.conv3, s.conv2,
                                                                   into(w.conv3, s.features));
}

// The logs' whole range maps onto +-kQuantum; each block's features get a unit of their own.
inline void quantise(const Reconstruct& p, RegionScratch& s) {
  const double low = log(double(p.offset)), high = log(1. + p.offset);
  const float centre = float((low + high) / 2), per_unit = float(2 * kQuantum / (high - low));
  for (int c = 0; c < kPositions / 2; ++c) {
    CFA_SIMD for (int i = 0; i < kLogPlane; ++i) {
      s.log_pairs[c][i] = pair_of((s.logs[2 * c][i] - centre) * per_unit,
                                  (s.logs[2 * c + 1][i] - centre) * per_unit);
    }
  }
  float* unit = s.feature_unit;
  std::fill_n(unit, kRegionBlocks, 1e-30f);
  for (const float* feature : s.features) {
    CFA_SIMD for (int i = 0; i < kRegionBlocks; ++i) {
      unit[i] = greater(unit[i], feature[i] * (1 / kQuantum));
    }
  }
  for (int f = 0; f < kFeatures / 2; ++f) {
    CFA_SIMD for (int i = 0; i < kRegionBlocks; ++i) {
      s.feature_pairs[f][i] =
          pair_of(s.features[2 * f][i] / unit[i], s.features[2 * f + 1][i] / unit[i]);
    }
  }
}

template <class T>
void decode_position(const Reconstruct& p, const Weights<T>& w, int position, RegionScratch& s) {
  constexpr bool kPairs = std::is_same_v<T, Pair>;
  using Windows = Walk<3, kRegionRows, kRegionColumns, kPitch>;
  using Blocks = Walk<1, kRegionRows, kRegionColumns, kRegionColumns>;
  const auto& [products, gates] = w.at[position];
  const auto choose = [](auto* pairs, auto* floats) {
    if constexpr (kPairs) return pairs; else return floats;
  };

  convolve<Windows, kVectors>(products, choose(s.log_pairs, s.logs),
                              [&](int k, int block, Vector<float> v) {
                                store(s.products[k] + block, v + products.bias[k]);
                              });
  float* all = reinterpret_cast<float*>(s.products);
  CFA_SIMD for (int i = 0; i < kValues * kRegionBlocks; ++i) all[i] = exponential(all[i]);
  convolve<Blocks, kVectors>(w.mix, s.products, [&](int k, int block, Vector<float> v) {
    store(s.proposals[k] + block, v + w.mix.bias[k]);
  });
  auto& gate = s.products;  // no longer needed
  convolve<Blocks, kVectors>(gates, choose(s.feature_pairs, s.features),
                             [&](int k, int block, Vector<float> v) {
                               if (kPairs) v *= load(s.feature_unit + block);
                               store(gate[k] + block, relu(v + gates.bias[k]));
                             });

  const float floor = p.normalise ? kGateFloor : 0;
  for (int colour = 0; colour < kColours; ++colour)
    for (int block = 0; block < kRegionBlocks; block += kFloats) {
      Vector<float> sum = {}, total = {};
      for (int k = colour * kProposals; k < (colour + 1) * kProposals; ++k) {
        const Vector<float> weight = load(gate[k] + block) + floor;
        sum += weight * load(s.proposals[k] + block);
        total += weight;
      }
      store(s.out[colour][position] + block, p.normalise ? sum / total : sum);
    }
}

inline void store_region(const Reconstruct& p, Region region, const RegionScratch& s) {
  const int top = region.top - p.y.shift, left = region.left - p.x.shift;
  const int y_end = lesser(kRegionRows * kBlock, p.y.size - top);
  const int x_end = lesser(kRegionColumns * kBlock, p.x.size - left);
  for (int colour = 0; colour < kColours; ++colour)
    for (int y = greater(0, -top); y < y_end; ++y) {
      float* line = p.out + ((region.image * kColours + colour) * p.y.size + top + y) * p.x.size;
      for (unsigned x = greater(0, -left); x < unsigned(x_end); ++x)
        line[left + int(x)] = saturate(s.out[colour][y % kBlock * kBlock + x % kBlock]
                                            [y / kBlock * kRegionColumns + x / kBlock]);
    }
}

template <class T>
void reconstruct(const Reconstruct& p) {
  const auto& weights = *static_cast<const Weights<T>*>(p.weights);
  const Regions<kRegionRows, kRegionColumns> regions(p);
  share_tasks(regions.count, [&](int64_t index) {
    auto& s = thread_scratch<RegionScratch>();
    load_region(p, regions[index], s);
    find_features(weights, s);
    if (std::is_same_v<T, Pair>) quantise(p, s);
    for (int position = 0; position < kPositions; ++position)
      decode_position(p, weights, position, s);
    store_region(p, regions[index], s);
  });
}

inline void run(const Reconstruct& p) {
  if constexpr (kHasPairs)
    if (p.fast) return reconstruct<Pair>(p);
  reconstruct<float>(p);
}
