// The paper's decoder over whole frames. A task takes four regions of 8x8 blocks through every
// layer, one position of the block at a time, so its activations stay in the cache.
//
// The log layer, 71% of the arithmetic, is a 3x3 convolution over blocks. It runs as Winograd's
// F(2x2, 3x3): 16 products give a quad of 2x2 blocks, in place of 36. Hence the order of the
// planes: one per corner of the quads, with the task's 64 quads as its lanes.

using namespace paper;

constexpr int kSide = 8, kPitch = kSide + 2;  // a region's blocks, and with its halo
constexpr int kPlane = 144;  // its 100 slots, rounded up to whole steps of the micro-kernel
constexpr int kTaskRegions = 4, kRegionQuads = kSide * kSide / 4;
constexpr int kQuads = kTaskRegions * kRegionQuads;

template <class T>
struct Weights {
  Layer<float, kFeatures, 1, kPositions, 8> conv1;  // its terms cancel too much for 16 bits
  Layer<T, kFeatures, 4, kFeatures, 8> conv2, conv3;
  Layer<T, kValues, 1, kValues, kRows> mix;
  struct {
    Layer<T, kValues, 16, kPositions, kRows> products;  // a tap is one of Winograd's terms
    Layer<T, kValues, 1, kFeatures, kRows> gates;
  } at[kPositions];
};

template <class T>
struct alignas(64) TaskScratch {
  // One region's, by slot.
  Input<float, kPositions, kPlane> light;
  float hidden[kFeatures][kPlane];
  Input<T, kFeatures, kPlane> hidden_input;
  // The task's, by quad.
  T logs[16][kPositions / kPerWord<T>][kQuads];
  float features[4][kFeatures][kQuads];
  Input<T, kFeatures, kQuads> gate_input[4];
  // One position's.
  T terms[16][kRows][kQuads];
  float values[4][kValues][kQuads], gates[kValues][kQuads];
  Input<T, kValues, kQuads> mix_input;
  float out[kColours][kBlock][4][kQuads];  // one row of each block's pixels
};

// The slot of a quad's top left block, or equally of its window's.
constexpr int quad_slot(int quad) {
  return quad / (kSide / 2) * 2 * kPitch + quad % (kSide / 2) * 2;
}

inline void load_region(const Reconstruct& p, Region region, float (&light)[kPositions][kPlane]) {
  int columns[kPitch * kBlock];
  for (int x = 0; x < kPitch * kBlock; ++x)
    columns[x] = source_pixel(p.x, region.left - kBlock + x);
  for (int y = 0; y < kPitch * kBlock; ++y) {
    const int64_t row = region.image * p.y.size + source_pixel(p.y, region.top - kBlock + y);
    const float* line = p.mosaic + row * p.x.size;
    for (int x = 0; x < kPitch * kBlock; ++x)
      light[y % kBlock * kBlock + x % kBlock][y / kBlock * kPitch + x / kBlock] =
          saturate(line[columns[x]] * p.scale);
  }
}

// The layers run over the planes as flat arrays; what they compute past a line's end is not used.
template <class T>
void find_features(const Weights<T>& w, int first_quad, TaskScratch<T>& s) {
  constexpr int kWide = kVectors == 4 ? 3 : 1;
  convolve<kPlane, kWide, true>(w.conv1, s.light, s.hidden);
  for (const auto* layer : {&w.conv2, &w.conv3}) {
    take(s.hidden, s.hidden_input, true);
    convolve<96, kWide, true, kPitch>(*layer, s.hidden_input, s.hidden);
    for (float* plane : s.hidden) std::fill(plane + 96, plane + kPlane, 0.f);
  }
  for (int corner = 0; corner < 4; ++corner)
    for (int f = 0; f < kFeatures; ++f)
      for (int q = 0; q < kRegionQuads; ++q)
        s.features[corner][f][first_quad + q] =
            s.hidden[f][quad_slot(q) + corner / 2 * kPitch + corner % 2];
}

// Winograd's input transform along one axis of a 4x4 window.
CFA_INLINE void transform_input(float (&d)[16][kRegionQuads], int line_step, int step) {
  for (int i = 0; i < 4 * line_step; i += line_step) {
    CFA_SIMD for (int q = 0; q < kRegionQuads; ++q) {
      winograd_input(d[i][q], d[i + step][q], d[i + 2 * step][q], d[i + 3 * step][q]);
    }
  }
}

// As pairs, the logs' whole range maps onto the integers within kQuantum. Their transform is
// then exact and fits 16 bits, so the 32-bit sums may wrap on the way and still end right.
template <class T>
void find_logs(const Reconstruct& p, int first_quad, TaskScratch<T>& s) {
  constexpr int kWord = kPerWord<T>;
  const double low = log(double(p.offset)), high = log(1. + p.offset);
  const float centre = float((low + high) / 2), per_unit = float(2 * kQuantum / (high - low));
  const float offset = p.offset;
  for (int word = 0; word < kPositions / kWord; ++word) {
    float d[kWord][16][kRegionQuads];
    for (int half = 0; half < kWord; ++half) {
      float logs[112];
      CFA_SIMD for (int i = 0; i < 112; ++i) {
        const float value = logarithm(s.light.planes[word * kWord + half][i] + offset);
        logs[i] = kWord == 2 ? __builtin_rintf((value - centre) * per_unit) : value;
      }
      for (int i = 0; i < 16; ++i)
        for (int q = 0; q < kRegionQuads; ++q)
          d[half][i][q] = logs[quad_slot(q) + i / 4 * kPitch + i % 4];
      transform_input(d[half], 4, 1);
      transform_input(d[half], 1, 4);
    }
    for (int i = 0; i < 16; ++i) {
      CFA_SIMD for (int q = 0; q < kRegionQuads; ++q) {
        if constexpr (kWord == 2)
          s.logs[i][word][first_quad + q] = pair_of(d[0][i][q], d[1][i][q]);
        else
          s.logs[i][word][first_quad + q] = d[0][i][q];
      }
    }
  }
}

// W log s at one position, for all four corners.
template <class T, class Layer>
void find_exponents(const Layer& layer, TaskScratch<T>& s) {
  using Wrapping = Vector<std::conditional_t<kPerWord<T> == 2, uint32_t, float>>;
  for (int group = 0; group < Layer::kGroups; ++group) {
    for (int term = 0; term < 16; ++term)
      for (int q = 0; q < kQuads; q += kVectors * kFloats) {
        Sums<T, kRows, kVectors> sums;
        add_tap<kQuads>(layer, group, term, s.logs[term][0] + q, sums);
        sums.write(s.terms[term][0] + q, kQuads, kFloats);
      }
    for (int r = 0; r < kRows; ++r) {
      const int output = group * kRows + r;
      const float scale = layer.scale[output], bias = layer.bias[output];
      for (int q = 0; q < kQuads; q += kFloats) {
        Wrapping lines[2][4], quad[4];
        CFA_UNROLL for (int i = 0; i < 4; ++i) {
          winograd_output([&](int j) { return Wrapping(load(s.terms[4 * i + j][r] + q)); },
                          lines[0][i], lines[1][i]);
        }
        CFA_UNROLL for (int x = 0; x < 2; ++x) {
          winograd_output([&](int i) { return lines[x][i]; }, quad[x], quad[2 + x]);
        }
        CFA_UNROLL for (int corner = 0; corner < 4; ++corner) {
          const Vector<T> sum = Vector<T>(quad[corner]);
          store(s.values[corner][output] + q,
                __builtin_convertvector(sum, Vector<float>) * scale + bias);
        }
      }
    }
  }
}

template <class T>
void decode_position(const Reconstruct& p, const Weights<T>& w, int position, TaskScratch<T>& s) {
  find_exponents(w.at[position].products, s);
  const float floor = p.normalise ? kGateFloor : 0;
  for (int corner = 0; corner < 4; ++corner) {
    auto& values = s.values[corner];  // exponents, then products, then proposals
    for (float* plane : values) {
      CFA_SIMD for (int q = 0; q < kQuads; ++q) plane[q] = exponential(plane[q]);
    }
    take(values, s.mix_input);
    convolve<kQuads, kVectors, false>(w.mix, s.mix_input, values);
    convolve<kQuads, kVectors, true>(w.at[position].gates, s.gate_input[corner], s.gates);
    for (int colour = 0; colour < kColours; ++colour)
      for (int q = 0; q < kQuads; q += kFloats) {
        Vector<float> sum = {}, total = {};
        for (int k = colour * kProposals; k < (colour + 1) * kProposals; ++k) {
          const Vector<float> gate = load(s.gates[k] + q) + floor;
          sum += gate * load(values[k] + q);
          total += gate;
        }
        store(s.out[colour][position % kBlock][corner] + q, p.normalise ? sum / total : sum);
      }
  }
}

// Writes pixel row `row` of each of the region's blocks.
inline void store_row(const Reconstruct& p, Region region, int first_quad, int row,
                      const float (&out)[kColours][kBlock][4][kQuads]) {
  const int left = region.left - p.x.shift, end = lesser(kSide * kBlock, p.x.size - left);
  for (int line = 0; line < kSide; ++line) {
    const int y = region.top + line * kBlock + row - p.y.shift;
    if (y < 0 || y >= p.y.size) continue;
    for (int colour = 0; colour < kColours; ++colour) {
      float* to = p.out + ((region.image * kColours + colour) * p.y.size + y) * p.x.size;
      for (unsigned x = greater(0, -left); int(x) < end; ++x)
        to[left + int(x)] = saturate(out[colour][x % kBlock][line % 2 * 2 + x / kBlock % 2]
                                        [first_quad + line / 2 * (kSide / 2) + x / (2 * kBlock)]);
    }
  }
}

template <class T>
void reconstruct(const Reconstruct& p) {
  const auto& w = *static_cast<const Weights<T>*>(p.weights);
  const Regions<kSide, kSide> regions(p);
  // Where groups of regions are too few to share out evenly, their pixel rows are split too.
  const int64_t groups = ceil_div<int64_t>(regions.count, kTaskRegions), threads = thread_count();
  int parts = 1;
  while (parts < kBlock && groups * parts < 4 * threads && groups * parts % threads) parts *= 2;
  share_tasks(groups * parts, [&](int64_t task) {
    auto& s = thread_scratch<TaskScratch<T>>();
    const int64_t first = task / parts * kTaskRegions;
    const int count = int(lesser<int64_t>(kTaskRegions, regions.count - first));
    for (int i = 0; i < count; ++i) {  // spare lanes keep old values, and are never stored
      load_region(p, regions[first + i], s.light.planes);
      find_features(w, i * kRegionQuads, s);
      find_logs(p, i * kRegionQuads, s);
    }
    for (int corner = 0; corner < 4; ++corner) take(s.features[corner], s.gate_input[corner]);
    for (int row = task % parts; row < kBlock; row += parts) {
      for (int x = 0; x < kBlock; ++x) decode_position(p, w, row * kBlock + x, s);
      for (int i = 0; i < count; ++i)
        store_row(p, regions[first + i], i * kRegionQuads, row, s.out);
    }
  });
}

inline void run(const Reconstruct& p) {
  if constexpr (kHasPairs)
    if (p.fast) return reconstruct<Pair>(p);
  reconstruct<float>(p);
}
