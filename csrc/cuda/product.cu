// A matrix product that maps its operands on their way into shared memory, and its output on the
// way out. float32 runs on the tensor cores: each value is split in two TF32 parts, and three
// products of those keep 21 bits. float64, and cards before Ampere, use plain multiply-adds.
#include "common.cuh"

namespace cfa {
namespace {

constexpr int kDepth = 32;
constexpr int kPitch = kDepth + 4;  // puts a fragment's 8 rows x 4 columns in 32 different banks

// A block computes Side x Side outputs; a warp, Side / 2 x 32.
template <int Side>
struct Tiling {
  static constexpr int kSide = Side, kWarpsAcross = Side / 32, kWarps = 2 * kWarpsAcross;
  static constexpr int kRowTiles = Side / 32, kColumnTiles = 4;
  static constexpr int kStaged = Side * kDepth / (32 * kWarps);  // per thread and operand
  static_assert(8 % kWarps == 0 && kStaged * kWarps == Side);
};

// One operand's next tile, held in registers while the present one is multiplied.
template <class T, class Tile>
struct Staged {
  T value[Tile::kStaged], other[Tile::kStaged];
  uint32_t inside;

  // A warp reads one row of 32 where depth is contiguous, else 8 rows x 4.
  static CFA_DEVICE int2 place(const Operand<T>& from, int i) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, turn = i * Tile::kWarps;
    if (from.depth_stride == 1) return {turn + warp, lane};
    return {turn / 8 * 8 + lane % 8, (turn % 8 + warp) * 4 + lane / 8};
  }

  CFA_DEVICE void load(const Operand<T>& from, int64_t row, int64_t rows, int64_t k, int64_t end) {
    const int rows_left = int(lesser<int64_t>(rows - row, Tile::kSide));
    const int depth_left = int(lesser<int64_t>(end - k, kDepth));
    const int64_t corner = row * from.row_stride + k * from.depth_stride;
    inside = 0;
    CFA_UNROLL for (int i = 0; i < Tile::kStaged; ++i) {
      const int2 at = place(from, i);
      const int64_t index = corner + at.x * from.row_stride + at.y * from.depth_stride;
      const bool valid = at.x < rows_left && at.y < depth_left;
      inside |= uint32_t(valid) << i;
      value[i] = valid ? from.data[index] : 0;
      other[i] = valid && reads_other(from.mapping.map) ? from.mapping.other[index] : 0;
    }
  }

  CFA_DEVICE void store(const Operand<T>& from, T* tile) const {
    with_map(from.mapping.map, [&](auto fixed) {
      CFA_UNROLL for (int i = 0; i < Tile::kStaged; ++i) {
        const int2 at = place(from, i);
        constexpr Map kMap = decltype(fixed)::kMap;
        T mapped = apply(kMap, value[i], other[i], from.mapping.offset);
        if (kMap == Map::kLog) mapped = greater(T(-1e30), mapped);  // log 0 would split into NaN
        ptx::store_shared<T>(tile + at.x * kPitch + at.y, inside >> i & 1 ? mapped : 0);
      }
    });
  }
};

struct Split {
  uint32_t high, low;
};

CFA_DEVICE Split load_split(const float* from) {
  const float value = ptx::load_shared<float>(from);
  const uint32_t high = ptx::to_tf32(value);
  return {high, ptx::to_tf32(value - bits_as<float>(high))};
}

// `a` and `b` are the warp's first rows. Sums are laid out as mma's accumulators.
template <bool Tf32, int Rows, int Columns>
CFA_DEVICE void multiply_on_tensor_cores(const float* a, const float* b,
                                         float (&sums)[Rows][Columns][4]) {
  const int own = threadIdx.x % 32 / 4 * kPitch + threadIdx.x % 4;
  CFA_ROLLED for (int k = own; k < own + kDepth; k += 8) {
    Split y[Columns][2];
    CFA_UNROLL for (int i = 0; i < 2 * Columns; ++i) {
      y[i / 2][i % 2] = load_split(b + i / 2 * 8 * kPitch + i % 2 * 4 + k);
    }
    CFA_UNROLL for (int m = 0; m < Rows; ++m) {
      Split x[4];
      CFA_UNROLL for (int i = 0; i < 4; ++i) {
        x[i] = load_split(a + (m * 16 + i % 2 * 8) * kPitch + i / 2 * 4 + k);
      }
      const uint4 high{x[0].high, x[1].high, x[2].high, x[3].high};
      const uint4 low{x[0].low, x[1].low, x[2].low, x[3].low};
      CFA_UNROLL for (int n = 0; n < Columns; ++n) {
        if constexpr (Tf32) {
          ptx::mma_tf32(sums[m][n], high, {y[n][0].high, y[n][1].high});
        } else {
          // Tensor cores truncate their sums, so the long sum is kept outside them.
          float step[4] = {};
          ptx::mma_tf32(step, low, {y[n][0].high, y[n][1].high});
          ptx::mma_tf32(step, high, {y[n][0].low, y[n][1].low});
          ptx::mma_tf32(step, high, {y[n][0].high, y[n][1].high});
          CFA_UNROLL for (int i = 0; i < 4; ++i) sums[m][n][i] += step[i];
        }
      }
    }
  }
}

// Where, in the warp's outputs, a lane's sum [m][n][i] belongs.
CFA_DEVICE int row_of(int m, int i) { return m * 16 + i / 2 * 8 + threadIdx.x % 32 / 4; }
CFA_DEVICE int column_of(int n, int i) { return n * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class T, int Rows, int Columns>
CFA_DEVICE void multiply_plainly(const T* a, const T* b, T (&sums)[Rows][Columns][4]) {
  CFA_ROLLED for (int k = 0; k < kDepth; ++k) {
    T x[Rows][2], y[Columns][2];
    CFA_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
      x[i / 2][i % 2] = ptx::load_shared<T>(a + row_of(i / 2, i % 2 * 2) * kPitch + k);
    }
    CFA_UNROLL for (int i = 0; i < 2 * Columns; ++i) {
      y[i / 2][i % 2] = ptx::load_shared<T>(b + column_of(i / 2, i % 2) * kPitch + k);
    }
    CFA_UNROLL for (int m = 0; m < Rows; ++m) {
      CFA_UNROLL for (int n = 0; n < Columns; ++n) {
        CFA_UNROLL for (int i = 0; i < 4; ++i) sums[m][n][i] += x[m][i / 2] * y[n][i % 2];
      }
    }
  }
}

template <class T, int Rows, int Columns>
CFA_DEVICE void multiply(const T* a, const T* b, bool tf32, T (&sums)[Rows][Columns][4]) {
  if constexpr (sizeof(T) == 4) {
    CFA_IF_AMPERE {
      if (tf32) return multiply_on_tensor_cores<true>(a, b, sums);
      return multiply_on_tensor_cores<false>(a, b, sums);
    }
  }
  multiply_plainly(a, b, sums);
}

// A block sums over `span` of the depth; if that is not all of it, the blocks add atomically.
template <class T, class Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps) product_kernel(Product<T> p, int64_t span) {
  const int64_t across = ceil_div<int64_t>(p.n, Tile::kSide);
  const int64_t tiles = across * ceil_div<int64_t>(p.m, Tile::kSide), tile = blockIdx.x % tiles;
  const int64_t row = tile / across * Tile::kSide, column = tile % across * Tile::kSide;
  const int64_t begin = blockIdx.x / tiles * span, end = lesser(begin + span, p.k);
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / Tile::kWarpsAcross * (Tile::kSide / 2);
  const int warp_column = warp % Tile::kWarpsAcross * 32;
  T* a = reinterpret_cast<T*>(ptx::shared_memory());
  T* b = a + Tile::kSide * kPitch;

  T sums[Tile::kRowTiles][Tile::kColumnTiles][4] = {};
  Staged<T, Tile> next_a, next_b;
  next_a.load(p.a, row, p.m, begin, end);
  next_b.load(p.b, column, p.n, begin, end);
  for (int64_t k = begin; k < end; k += kDepth) {
    next_a.store(p.a, a);
    next_b.store(p.b, b);
    ptx::sync_block();
    next_a.load(p.a, row, p.m, k + kDepth, end);
    next_b.load(p.b, column, p.n, k + kDepth, end);
    multiply(a + warp_row * kPitch, b + warp_column * kPitch, p.tf32, sums);
    ptx::sync_block();
  }

  const auto each_output = [&](auto body) {
    CFA_UNROLL for (int j = 0; j < Tile::kRowTiles * Tile::kColumnTiles * 4; ++j) {
      const int m = j / 4 / Tile::kColumnTiles, n = j / 4 % Tile::kColumnTiles, i = j % 4;
      const int64_t y = row + warp_row + row_of(m, i), x = column + warp_column + column_of(n, i);
      if (y >= p.m || x >= p.n) continue;
      body(sums[m][n][i], y * p.n + x, x);
    }
  };
  // Every load comes before the first store, which might alias it.
  with_map(p.mapping.map, [&](auto fixed) {
    constexpr Map kMap = decltype(fixed)::kMap;
    each_output([&](T& sum, int64_t at, int64_t x) {
      sum = apply(kMap, sum + (p.bias && !begin ? p.bias[x] : 0),
                  reads_other(kMap) ? p.mapping.other[at] : 0, p.mapping.offset);
    });
  });
  each_output([&](T sum, int64_t at, int64_t) {
    if (span < p.k)
      ptx::atomic_add(p.out + at, sum);
    else
      p.out[at] = sum;
  });
}

template <int Side, class T>
int64_t tile_count(const Product<T>& p) {
  return ceil_div<int64_t>(p.m, Side) * ceil_div<int64_t>(p.n, Side);
}

template <int Side, class T>
void launch_tiles(const Product<T>& p, int multiprocessors, Stream stream) {
  // Few outputs over a long depth would leave the card idle. Only a linear map allows a split.
  const int64_t tiles = tile_count<Side>(p),
                steps = greater<int64_t>(ceil_div<int64_t>(p.k, kDepth), 1);
  const bool linear = p.mapping.map == Map::kNone || reads_other(p.mapping.map);
  const int64_t wanted = linear ? lesser(2 * multiprocessors / tiles, steps / 4) : 1;
  const int64_t span = ceil_div(steps, greater<int64_t>(wanted, 1)), splits = ceil_div(steps, span);
  if (splits > 1) ptx::zero(p.out, p.m * p.n * sizeof(T), stream);
  ptx::launch(product_kernel<T, Tiling<Side>>, tiles * splits, 32 * Tiling<Side>::kWarps,
              2 * Side * kPitch * sizeof(T), stream, p, span * kDepth);
}

}  // namespace

template <class T>
void launch(const Product<T>& p, Stream stream) {
  const int multiprocessors = ptx::current_card().multiprocessors;
  if constexpr (sizeof(T) == 4)
    if (tile_count<128>(p) >= 2 * multiprocessors)
      return launch_tiles<128>(p, multiprocessors, stream);
  launch_tiles<64>(p, multiprocessors, stream);
}

template void launch(const Product<float>&, Stream);
template void launch(const Product<double>&, Stream);

}  // namespace cfa
