// The paper's decoder over whole frames, in one kernel with fp16 operands and float32 sums.
//
// A warp owns a region 8 blocks wide. It finds the region's features once and keeps them in
// registers, keeps its log image in shared memory, and for each position of the block runs
// products -> exp -> mix -> gates -> sum without leaving the registers. The 64 positions are
// independent, so the grid splits the list of (group of regions, position) evenly, at any size.
#include "weight_ring.cuh"

namespace cfa {
namespace {

using namespace paper;

// A slot is one block: 64 halves, padded so that eight neighbours fall in different banks.
constexpr int kColumns = 8, kPitch = kColumns + 2, kSlotBytes = 144;
constexpr int kValueTiles = kValues / 8, kColourTiles = kProposals / 8;
constexpr int kMixSteps = (kValues + 15) / 16, kFeatureSteps = kFeatures / 16;
constexpr float kTypicalLight = 0.1f;  // logs are centred here; packing.py adds it back

// Row tile t of a warp holds block rows t and t + Tiles. Moving the window down a block then turns
// tile t into tile t + 1, so Tiles + 2 loads serve the 3 * Tiles operands of a column of taps.
template <int Tiles, int Warps, int Stages>
struct Traits {
  static constexpr int kTiles = Tiles, kWarps = Warps, kStages = Stages;
  static constexpr int kRows = 2 * Tiles, kThreads = 32 * Warps;
  static constexpr int kPlaneBytes = (kRows + 2) * kPitch * kSlotBytes;
  static constexpr int kSharedBytes = Stages * kStageBytes + Warps * 2 * kPlaneBytes;
  using Ring = WeightRing<Stages, kThreads>;
  static_assert(Stages >= 2, "one stage is read while another is filled");
  static_assert(kRows <= 4, "each lane of a quad stores one block row");
  static_assert(kSharedBytes <= 227 * 1024);
};

// Fills a plane with map(light) of the region and its halo.
template <class T, class Transform>
CFA_DEVICE void load_region(const Reconstruct& p, Region region, char* plane, Transform map) {
  const int lane = ptx::fresh_lane();
  const float* image = p.mosaic + region.image * p.y.size * p.x.size;
  ptx::sync_warp();
  CFA_ROLLED for (int row = 0; row < T::kRows + 2; ++row) {
    float2 light[kPitch];
    CFA_UNROLL for (int slot = 0; slot < kPitch; ++slot) {
      const int y = source_pixel(p.y, region.top + (row - 1) * kBlock + lane / 4);
      const int x = region.left + (slot - 1) * kBlock + lane % 4 * 2;
      const float* line = image + int64_t(y) * p.x.size;
      light[slot] = {line[source_pixel(p.x, x)], line[source_pixel(p.x, x + 1)]};
    }
    CFA_UNROLL for (int slot = 0; slot < kPitch; ++slot) {
      ptx::store_shared(plane + (row * kPitch + slot) * kSlotBytes + lane * 4,
                        ptx::to_halves(map(saturate(light[slot].x * p.scale)),
                                       map(saturate(light[slot].y * p.scale))));
    }
  }
  ptx::sync_warp();
}

// Two accumulator tiles side by side are, once rounded, the A operand of the next product.
CFA_DEVICE uint4 as_operand(const float (&left)[4], const float (&right)[4]) {
  return {ptx::to_halves(left[0], left[1]), ptx::to_halves(left[2], left[3]),
          ptx::to_halves(right[0], right[1]), ptx::to_halves(right[2], right[3])};
}

CFA_DEVICE float of_column(float2 pair, int i) { return i % 2 ? pair.y : pair.x; }

// Where the rows of a layer's tiles lie in a plane: Rows x Columns blocks in reading order.
template <int Rows, int Columns>
struct Halo {
  static constexpr int kCount = Rows * Columns, kTiles = (kCount + 15) / 16;
  static CFA_DEVICE int slot(int tile, int row) {
    const int index = lesser(tile * 16 + row, kCount - 1);
    return index / Columns * kPitch + index % Columns;
  }
};

// The same for the region's own blocks, in the order that Traits describes.
template <class T>
struct Own {
  static constexpr int kTiles = T::kTiles;
  static CFA_DEVICE int slot(int tile, int row) {
    return (tile + row / 8 * kTiles) * kPitch + row % 8;
  }
};

// Half of one layer of the features: its next 64 outputs, as steps First to First + 3 of `out`.
template <class T, class Blocks, int Taps, int Planes, int First, int Steps>
CFA_DEVICE void convolve(typename T::Ring& ring, const char* planes,
                         uint4 (&out)[Blocks::kTiles][Steps]) {
  constexpr int kTiles = Blocks::kTiles;
  const int lane = ptx::fresh_lane();
  float sums[kTiles][8][4] = {};
  Stage stage;
  CFA_ROLLED for (int step = 0; step < Taps * Taps * Planes; ++step) {
    stage = ring.next();
    const int tap = step / Planes;
    const char* in = planes + step % Planes * T::kPlaneBytes +
                     (tap / Taps * kPitch + tap % Taps) * kSlotBytes + lane / 16 * 16;
    uint4 a[kTiles];
    stage.each_fragment<0, 32>([&](int i, uint2 b) {
      CFA_UNROLL for (int t = 0; t < kTiles; ++t) {
        if (i % 8 == 0)
          a[t] = ptx::load_matrices(in + Blocks::slot(t, lane % 16) * kSlotBytes + i / 8 * 32);
        ptx::mma_f16(sums[t][i % 8], a[t], b);
      }
    });
  }
  CFA_UNROLL for (int n = 0; n < 8; ++n) {
    const float2 bias = stage.bias(n);
    CFA_UNROLL for (int t = 0; t < kTiles; ++t) {
      CFA_UNROLL for (int i = 0; i < 4; ++i) {
        sums[t][n][i] = fmaxf(sums[t][n][i] + of_column(bias, i), 0.f);
      }
      if (n % 2) out[t][First + n / 2] = as_operand(sums[t][n - 1], sums[t][n]);
    }
  }
}

// Four steps of features fill a plane.
template <class T, class Blocks, int Steps>
CFA_DEVICE void store_features(const uint4 (&features)[Blocks::kTiles][Steps], char* planes) {
  const int lane = ptx::fresh_lane();
  ptx::sync_warp();
  CFA_UNROLL for (int j = 0; j < 2 * Blocks::kTiles; ++j) {
    const int tile = j / 2, row = j % 2 * 8 + lane / 4;
    if (tile * 16 + row >= Blocks::kCount) continue;
    char* slot = planes + Blocks::slot(tile, row) * kSlotBytes + lane % 4 * 4;
    CFA_UNROLL for (int k = 0; k < Steps; ++k) {
      char* to = slot + k / 4 * T::kPlaneBytes + k % 4 * 32;
      ptx::store_shared(to, j % 2 ? features[tile][k].y : features[tile][k].x);
      ptx::store_shared(to + 16, j % 2 ? features[tile][k].w : features[tile][k].z);
    }
  }
  ptx::sync_warp();
}

// The three convolutions. Each one's output takes its input's place in the warp's two planes.
template <class T>
CFA_DEVICE void find_features(const Reconstruct& p, Region region, typename T::Ring& ring,
                              char* planes, uint4 (&features)[T::kTiles][kFeatureSteps]) {
  using First = Halo<T::kRows + 2, kColumns + 2>;
  using Second = Halo<T::kRows + 1, kColumns + 1>;
  load_region<T>(p, region, planes + T::kPlaneBytes, [](float light) { return light; });
  CFA_ROLLED for (int half = 0; half < 2; ++half) {
    uint4 first[First::kTiles][4];
    convolve<T, First, 1, 1, 0>(ring, planes + T::kPlaneBytes, first);
    store_features<T, First>(first, planes + half * T::kPlaneBytes);
  }
  uint4 second[Second::kTiles][kFeatureSteps];
  convolve<T, Second, 2, 2, 0>(ring, planes, second);
  convolve<T, Second, 2, 2, 4>(ring, planes, second);
  store_features<T, Second>(second, planes);
  convolve<T, Own<T>, 2, 2, 0>(ring, planes, features);
  convolve<T, Own<T>, 2, 2, 4>(ring, planes, features);
}

// exp(W log s) for one position, as the mix's operand. A stage is one column of taps and four
// pixel rows; a row of eight pixels is one row of an ldmatrix, so no window is ever built.
template <class T>
CFA_DEVICE void find_products(typename T::Ring& ring, const char* logs,
                              uint4 (&products)[T::kTiles][kMixSteps]) {
  const int lane = threadIdx.x % 32;
  float sums[T::kTiles][2 * kMixSteps][4] = {};  // the last tile stays zero, as padding
  const char* own = logs + Own<T>::slot(0, lane % 16) * kSlotBytes + lane / 16 * 16;
  Stage stage;
  CFA_ROLLED for (int step = 0; step < kProductStages; ++step) {
    stage = ring.next();
    const char* in = own + step / 2 * kSlotBytes + step % 2 * 64;
    uint4 a[T::kTiles + 2];
    stage.each_fragment<0, 6 * kValueTiles>([&](int i, uint2 b) {
      const int k = i / (3 * kValueTiles), tap = i / kValueTiles % 3, n = i % kValueTiles;
      CFA_UNROLL for (int t = 0; t < T::kTiles + 2; ++t) {
        if (tap == 0 && n == 0) a[t] = ptx::load_matrices(in + t * kPitch * kSlotBytes + k * 32);
      }
      CFA_UNROLL for (int t = 0; t < T::kTiles; ++t) ptx::mma_f16(sums[t][n], a[t + tap], b);
    });
  }
  CFA_UNROLL for (int n = 0; n < kValueTiles; ++n) {
    const float2 bias = stage.bias(n);
    CFA_UNROLL for (int j = 0; j < T::kTiles * 4; ++j) {
      sums[j / 4][n][j % 4] = ptx::exp2_approx(sums[j / 4][n][j % 4] + of_column(bias, j));
    }
  }
  CFA_UNROLL for (int t = 0; t < T::kTiles; ++t) {
    CFA_UNROLL for (int k = 0; k < kMixSteps; ++k) {
      products[t][k] = as_operand(sums[t][2 * k], sums[t][2 * k + 1]);
    }
  }
}

// One colour's proposals or gates, before the ReLU.
template <int FirstUnit, int FirstBias, int Tiles, int Steps>
CFA_DEVICE void project(Stage stage, const uint4 (&in)[Tiles][Steps],
                        float (&out)[Tiles][kColourTiles][4]) {
  CFA_UNROLL for (int n = 0; n < kColourTiles; ++n) {
    const float2 bias = stage.bias(FirstBias + n);
    CFA_UNROLL for (int j = 0; j < Tiles * 4; ++j) out[j / 4][n][j % 4] = of_column(bias, j);
  }
  stage.each_fragment<FirstUnit, Steps * kColourTiles>([&](int i, uint2 b) {
    CFA_UNROLL for (int t = 0; t < Tiles; ++t) {
      ptx::mma_f16(out[t][i % kColourTiles], in[t][i / kColourTiles], b);
    }
  });
}

// The gated sum for the block in column lane / 4 and row lane % 4.
template <int Tiles>
CFA_DEVICE float blend(const float (&proposals)[Tiles][kColourTiles][4],
                       const float (&gates)[Tiles][kColourTiles][4], bool normalise) {
  const int lane = threadIdx.x % 32;
  const float floor = normalise ? float(kGateFloor) : 0;
  float own_sum = 0, own_total = 1;
  CFA_UNROLL for (int row = 0; row < 2 * Tiles; ++row) {
    float sum = 0, total = 0;
    CFA_UNROLL for (int j = 0; j < 2 * kColourTiles; ++j) {
      const int i = row / Tiles * 2 + j % 2;
      const float gate = fmaxf(gates[row % Tiles][j / 2][i], 0.f) + floor;
      sum += gate * proposals[row % Tiles][j / 2][i];
      total += gate;
    }
    sum = group_sum<4>(sum), total = group_sum<4>(total);
    if (row == lane % 4) own_sum = sum, own_total = total;
  }
  return normalise ? own_sum / own_total : own_sum;
}

template <class T>
CFA_DEVICE void decode_region(const Reconstruct& p, Region region, bool wanted, int first,
                              int end) {
  typename T::Ring ring(ptx::shared_memory(), p.weights, first, end);
  char* planes =
      ptx::shared_memory() + T::kStages * kStageBytes + threadIdx.x / 32 * 2 * T::kPlaneBytes;

  uint4 features[T::kTiles][kFeatureSteps];
  find_features<T>(p, region, ring, planes, features);

  const float centre = log2f(kTypicalLight + p.offset);
  load_region<T>(p, region, planes, [&](float light) { return log2f(light + p.offset) - centre; });

  const int lane = ptx::fresh_lane();
  const int top = region.top + lane % 4 * kBlock - p.y.shift;
  const int left = region.left + lane / 4 * kBlock - p.x.shift;
  CFA_ROLLED for (int position = first; position < end; ++position) {
    uint4 products[T::kTiles][kMixSteps];
    find_products<T>(ring, planes, products);
    const int y = top + position / kBlock, x = left + position % kBlock;
    const bool inside =
        wanted && lane % 4 < T::kRows && y >= 0 && y < p.y.size && x >= 0 && x < p.x.size;
    CFA_ROLLED for (int colour = 0; colour < kColours; ++colour) {
      const Stage stage = ring.next();
      float gates[T::kTiles][kColourTiles][4], proposals[T::kTiles][kColourTiles][4];
      project<0, 0>(stage, features, gates);
      project<kFeatureSteps * kColourTiles / 2, kColourTiles>(stage, products, proposals);
      const float value = saturate(blend(proposals, gates, p.normalise));
      if (inside) p.out[((region.image * kColours + colour) * p.y.size + y) * p.x.size + x] = value;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) reconstruct_kernel(Reconstruct p, int64_t items) {
  CFA_IF_AMPERE {
    const Regions<T::kRows, kColumns> regions(p);
    const int64_t last = items * (blockIdx.x + 1) / gridDim.x;
    for (int64_t item = items * blockIdx.x / gridDim.x; item < last;) {
      const int first = int(item % kPositions),
                end = int(lesser<int64_t>(first + last - item, kPositions));
      // A spare warp repeats the last region, because it must still copy weights and meet barriers.
      const int64_t index = item / kPositions * T::kWarps + threadIdx.x / 32;
      decode_region<T>(p, regions[lesser(index, regions.count - 1)], index < regions.count, first,
                       end);
      item += end - first;
    }
  }
}

template <class T>
void launch_candidate(const Reconstruct& p, const ptx::Card& card, Stream stream) {
  constexpr int kReservedBytes = 1024, kLeastPositions = 4;  // fewer would not repay the features
  const int resident = card.shared_per_multiprocessor / (T::kSharedBytes + kReservedBytes);
  const int64_t regions = Regions<T::kRows, kColumns>(p).count;
  const int64_t items = ceil_div<int64_t>(regions, T::kWarps) * kPositions;
  const int64_t blocks = lesser<int64_t>(card.multiprocessors * resident, items / kLeastPositions);
  ptx::launch(reconstruct_kernel<T>, blocks, T::kThreads, T::kSharedBytes, stream, p, items);
}

struct Entry {
  Candidate shape;
  void (*launch)(const Reconstruct&, const ptx::Card&, Stream);
};

template <class T>
constexpr Entry entry() {
  return {{T::kRows, T::kWarps, T::kStages, T::kSharedBytes}, launch_candidate<T>};
}

// The default is the first that fits: 227 KB on sm_90, 163 KB on sm_80, 99 KB on sm_86 and sm_89.
using Smallest = Traits<2, 4, 2>;
constexpr Entry kEntries[] = {entry<Traits<2, 8, 4>>(), entry<Traits<2, 6, 4>>(),
                              entry<Traits<2, 4, 3>>(), entry<Smallest>(),
                              entry<Traits<1, 8, 4>>()};

std::vector<Entry> fitting(const ptx::Card& card) {
  std::vector<Entry> entries;
  if (!ptx::compiled_for_ampere(reconstruct_kernel<Smallest>)) return entries;
  for (const Entry& entry : kEntries)
    if (entry.shape.shared_bytes <= card.shared_per_block) entries.push_back(entry);
  return entries;
}

}  // namespace

std::vector<Candidate> candidates() {
  std::vector<Candidate> shapes;
  for (const Entry& entry : fitting(ptx::current_card())) shapes.push_back(entry.shape);
  return shapes;
}

int64_t packed_bytes(bool fast, const Shape& s) {
  const bool compiled = s.block_height == kBlock && s.block_width == kBlock &&
                        s.outputs == kColours && s.proposals == kProposals;
  if (!fast || !compiled || candidates().empty()) return 0;
  return (kFeatureStages + kPositions * kPositionStages) * kStageBytes;
}

void launch(const Reconstruct& p, Stream stream) {
  const ptx::Card card = ptx::current_card();
  const std::vector<Entry> entries = fitting(card);
  if (size_t(p.candidate) >= entries.size())
    throw std::invalid_argument("this card has no such candidate");
  entries[p.candidate].launch(p, card, stream);
}

}  // namespace cfa
