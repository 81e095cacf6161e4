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
constexpr int kMaxDepth = kMaxSide * kMaxSide;

// The layers that all positions share, and then each position's own two.
template <class T>
struct Weights {
  Weights(const Padded& size, const float* packed)
      : size(size),
        conv1(packed, kFeatures, size.depth),
        conv2(packed, kFeatures, kFeatures),
        conv3(packed, kFeatures, kFeatures),
        mix(packed, size.values, size.values),
        by_position(packed) {}

  Padded size;
  Layer<float, 1, 8> conv1;  // its terms cancel too much for 16 bits
  Layer<T, 4, 8> conv2, conv3;
  Layer<T, 1, kRows> mix;
  const float* by_position;
};

template <class T>
struct alignas(64) TaskScratch {
  // One region's, by slot.
  Input<float, kMaxDepth, kPlane> light;
  float hidden[kFeatures][kPlane];
  Input<T, kFeatures, kPlane> hidden_input;
  // The task's, by quad.
  T logs[16 * kMaxDepth / kPerWord<T>][kQuads];  // by Winograd's term, then word
  float features[4][kFeatures][kQuads];
  Input<T, kFeatures, kQuads> gate_input[4];
  // One position's.
  T terms[16][kRows][kQuads];
  float values[4][kMaxValues][kQuads], gates[kMaxValues][kQuads];
  Input<T, kMaxValues, kQuads> mix_input;
};

// The slot of a quad's top left block, or equally of its window's.
constexpr int quad_slot(int quad) {
  return quad / (kSide / 2) * 2 * kPitch + quad % (kSide / 2) * 2;
}

// Where one row of each block's pixels waits to be stored: (output, pixel, corner, quad).
inline int out_plane(const Reconstruct& p, int output, int x, int corner) {
  return ((output * p.x.block + x) * 4 + corner) * kQuads;
}

inline void load_region(const Reconstruct& p, Region region, float (&light)[kMaxDepth][kPlane]) {
  const int down = p.y.block, across = p.x.block;
  int columns[kPitch * kMaxSide];
  for (int x = 0; x < kPitch * across; ++x)
    columns[x] = source_pixel<false>(p.x, region.left - across + x);
  for (int y = 0; y < kPitch * down; ++y) {
    const int64_t row = region.image * p.y.size + source_pixel<false>(p.y, region.top - down + y);
    const float* line = p.mosaic + row * p.x.size;
    for (int x = 0; x < across; ++x) {
      float* to = light[y % down * across + x] + y / down * kPitch;
      for (int block = 0; block < kPitch; ++block)
        to[block] = saturate(line[columns[block * across + x]] * p.scale);
    }
  }
}

// The layers run over the planes as flat arrays; what they compute past a line's end is not used.
template <class T>
void find_features(const Weights<T>& w, int first_quad, TaskScratch<T>& s) {
  constexpr int kWide = kVectors == 4 ? 3 : 1;
  convolve<kPlane, kWide, true>(w.conv1, s.light, s.hidden);
  for (const auto* layer : {&w.conv2, &w.conv3}) {
    take(s.hidden, s.hidden_input, kFeatures, true);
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
void find_logs(const Reconstruct& p, int depth, int first_quad, TaskScratch<T>& s) {
  constexpr int kWord = kPerWord<T>;
  const int words = depth / kWord;
  const double low = log(double(p.offset)), high = log(1. + p.offset);
  const float centre = float((low + high) / 2), per_unit = float(2 * kQuantum / (high - low));
  const float offset = p.offset;
  for (int word = 0; word < words; ++word) {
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
          s.logs[i * words + word][first_quad + q] = pair_of(d[0][i][q], d[1][i][q]);
        else
          s.logs[i * words + word][first_quad + q] = d[0][i][q];
      }
    }
  }
}

// W log s at one position, for all four corners.
template <class T>
void find_exponents(const Layer<T, 16, kRows> layer, TaskScratch<T>& s) {
  using Wrapping = Vector<std::conditional_t<kPerWord<T> == 2, uint32_t, float>>;
  for (int group = 0; group < layer.groups; ++group) {
    for (int term = 0; term < 16; ++term)
      for (int q = 0; q < kQuads; q += kVectors * kFloats) {
        Sums<T, kRows, kVectors> sums;
        layer.template add_tap<kQuads>(group, term, s.logs[term * layer.words] + q, sums);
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
void decode_position(const Reconstruct& p, const Weights<T>& w, int y, int x, TaskScratch<T>& s,
                     float* out) {
  const int count = w.size.values, proposals = p.shape.proposals;
  const float* packed =
      w.by_position + (y * p.x.block + x) * w.size.position_size(kPerWord<T> == 2);
  const Layer<T, 16, kRows> products(packed, count, w.size.depth);  // a tap is a Winograd term
  const Layer<T, 1, kRows> gates(packed, count, kFeatures);
  find_exponents(products, s);
  const float floor = p.normalise ? kGateFloor : 0;
  for (int corner = 0; corner < 4; ++corner) {
    auto& values = s.values[corner];  // exponents, then products, then proposals
    for (float* plane : std::span(values, count)) {
      CFA_SIMD for (int q = 0; q < kQuads; ++q) plane[q] = exponential(plane[q]);
    }
    take(values, s.mix_input, count);
    convolve<kQuads, kVectors, false>(w.mix, s.mix_input, values);
    convolve<kQuads, kVectors, true>(gates, s.gate_input[corner], s.gates);
    for (int colour = 0; colour < p.shape.outputs; ++colour)
      for (int q = 0; q < kQuads; q += kFloats) {
        Vector<float> sum = {}, total = {};
        for (int k = colour * proposals; k < (colour + 1) * proposals; ++k) {
          const Vector<float> gate = load(s.gates[k] + q) + floor;
          sum += gate * load(values[k] + q);
          total += gate;
        }
        sum = relu(p.normalise ? sum / total : sum);
        store(out + out_plane(p, colour, x, corner) + q, sum < 1 ? sum : 1);
      }
  }
}

// Writes pixel row `row` of each of the region's blocks.
inline void store_row(const Reconstruct& p, Region region, int first_quad, int row,
                      const float* out) {
  const int left = region.left - p.x.shift, across = p.x.block;
  for (int line = 0; line < kSide; ++line) {
    const int y = region.top + line * p.y.block + row - p.y.shift;
    if (y < 0 || y >= p.y.size) continue;
    for (int output = 0; output < p.shape.outputs; ++output) {
      float* to = p.out + ((region.image * p.shape.outputs + output) * p.y.size + y) * p.x.size;
      for (int block = 0, x = left; block < kSide; ++block, x += across) {
        const float* from = out + out_plane(p, output, 0, line % 2 * 2 + block % 2) + first_quad +
                            line / 2 * (kSide / 2) + block / 2;
        for (int i = greater(0, -x); i < lesser(across, p.x.size - x); ++i)
          to[x + i] = from[i * 4 * kQuads];
      }
    }
  }
}

template <class T>
void reconstruct(const Reconstruct& p) {
  const Weights<T> w(Padded(p.shape), static_cast<const float*>(p.weights));
  const Regions<kSide, kSide> regions(p);
  // Where groups of regions are too few to share out evenly, their pixel rows are split too.
  const int64_t groups = ceil_div<int64_t>(regions.count, kTaskRegions), threads = thread_count();
  int parts = 1;
  while (2 * parts <= p.y.block && groups * parts < 4 * threads && groups * parts % threads)
    parts *= 2;
  share_tasks(groups * parts, [&](int64_t task) {
    auto& s = thread_scratch<TaskScratch<T>>();
    float* out = thread_buffers<1>({out_plane(p, p.shape.outputs, 0, 0)})[0];
    const int64_t first = task / parts * kTaskRegions;
    const int count = int(lesser<int64_t>(kTaskRegions, regions.count - first));
    for (int i = 0; i < count; ++i) {  // spare lanes keep old values, and are never stored
      load_region(p, regions[first + i], s.light.planes);
      find_features(w, i * kRegionQuads, s);
      find_logs(p, w.size.depth, i * kRegionQuads, s);
    }
    for (int corner = 0; corner < 4; ++corner) take(s.features[corner], s.gate_input[corner]);
    for (int row = task % parts; row < p.y.block; row += parts) {
      for (int x = 0; x < p.x.block; ++x) decode_position(p, w, row, x, s, out);
      for (int i = 0; i < count; ++i) store_row(p, regions[first + i], i * kRegionQuads, row, out);
    }
  });
}

inline void run(const Reconstruct& p) {
  if constexpr (kHasPairs)
    if (p.fast) return reconstruct<Pair>(p);
  reconstruct<float>(p);
}
