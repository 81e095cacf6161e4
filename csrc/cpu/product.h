// A matrix product that maps its operands while packing them, and its output while it is in cache.
// Each output is summed by one thread in a fixed order, so results do not depend on thread count.

constexpr int64_t kBlockRows = 44 * kRows, kBlockColumns = 768, kBlockDepth = 288;

template <class T>
constexpr int kPanel = kVectors * kLanes<T>;

template <class T>
struct alignas(64) ProductScratch {
  T b[kBlockDepth * kPanel<T>];
  T a[(kBlockRows + 16) * kBlockDepth];
};

// A rectangle of a matrix whose lines are contiguous.
struct Lines {
  int64_t count, length, start, stride;
};

template <class T>
Lines lines_of(const Operand<T>& from, int64_t row, int64_t rows, int64_t k, int64_t depth) {
  const int64_t start = row * from.row_stride + k * from.depth_stride;
  if (from.depth_stride == 1) return {rows, depth, start, from.row_stride};
  return {depth, rows, start, from.depth_stride};
}

template <class T>
void map_lines(const Mapping<T>& mapping, const T* from, Lines lines, T* to, int64_t to_stride) {
  with_map(mapping.map, [=](auto fixed) {
    constexpr Map kMap = decltype(fixed)::kMap;
    const T offset = mapping.offset;
    const int64_t length = lines.length;
    for (int64_t line = 0; line < lines.count; ++line) {
      const int64_t at = lines.start + line * lines.stride;
      const T *values = from + at, *others = reads_other(kMap) ? mapping.other + at : values;
      T* out = to + line * to_stride;
      CFA_SIMD for (int64_t i = 0; i < length; ++i) {
        out[i] = apply(kMap, values[i], others[i], offset);
      }
    }
  });
}

template <int Start, class V, size_t... I>
CFA_INLINE V interleave(V a, V b, std::index_sequence<I...>) {
  return V{(I % 2 ? b : a)[Start + I / 2]...};
}

// Transposes one square of vectors by rounds of perfect shuffles.
template <class T>
CFA_INLINE void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int N = kLanes<T>;
  constexpr auto kIndices = std::make_index_sequence<N>();
  Vector<T> v[N], next[N];
  CFA_UNROLL for (int i = 0; i < N; ++i) v[i] = load(from + i * from_stride);
  CFA_UNROLL for (int round = 0; round < __builtin_ctz(N); ++round) {
    CFA_UNROLL for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = interleave<0>(v[i], v[i + N / 2], kIndices);
      next[2 * i + 1] = interleave<N / 2>(v[i], v[i + N / 2], kIndices);
    }
    CFA_UNROLL for (int i = 0; i < N; ++i) v[i] = next[i];
  }
  CFA_UNROLL for (int i = 0; i < N; ++i) store(to + i * to_stride, v[i]);
}

// Packs `columns` rows of b as [depth][kPanel]. Lanes beyond them are never stored.
template <class T>
void pack_panel(const Operand<T>& b, int64_t first, int64_t columns, int64_t k, int64_t depth,
                T* panel) {
  if (b.depth_stride != 1)
    return map_lines(b.mapping, b.data, lines_of(b, first, columns, k, depth), panel, kPanel<T>);
  alignas(64) T lines[kLanes<T>][kBlockDepth];
  for (int64_t n = 0; n < columns; n += kLanes<T>) {
    Lines part = lines_of(b, first + n, lesser<int64_t>(kLanes<T>, columns - n), k, depth);
    const T* from = b.data + part.start;
    const bool ragged = part.count < kLanes<T> || depth % kLanes<T>;
    if (ragged || b.mapping.map != Map::kNone) {
      if (ragged) memset(lines, 0, sizeof lines);
      map_lines(b.mapping, b.data, part, lines[0], kBlockDepth);
      from = lines[0], part.stride = kBlockDepth;
    }
    for (int64_t d = 0; d < depth; d += kLanes<T>)
      transpose(from + d, part.stride, panel + d * kPanel<T> + n, kPanel<T>);
  }
}

// One block of a, packed with its own orientation, times one panel of b.
template <class T>
struct Strip {
  int64_t rows, columns, depth;
  const T *a, *b;
  const T* start;  // what the sums are added to: null, the bias or the output so far
  int64_t start_stride;
  T* out;
  int64_t out_stride;
  const T* next_b;  // the following panel, unpacked: it is fetched while this one is multiplied
  Lines next_lines;
};

template <class T, int Vectors, int64_t RowStride, int64_t DepthStride>
void multiply_strip(const Strip<T> s) {
  if constexpr (Vectors > 1)
    if (s.columns <= (Vectors - 1) * kLanes<T>)
      return multiply_strip<T, Vectors - 1, RowStride, DepthStride>(s);
  const Lines& next = s.next_lines;
  const int64_t lines_per_turn = ceil_div(next.count * kRows, s.rows);
  for (int64_t m = 0, line = 0; m < s.rows; m += kRows) {
    for (const int64_t end = lesser(line + lines_per_turn, next.count); line < end; ++line)
      for (int64_t i = 0; i < next.length; i += 64 / sizeof(T))
        __builtin_prefetch(s.next_b + next.start + line * next.stride + i, 0, 2);
    const int64_t rows = lesser<int64_t>(kRows, s.rows - m);
    T* out = s.out + m * s.out_stride;
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t i = 0; i < s.columns; i += 64 / sizeof(T))
        __builtin_prefetch(out + r * s.out_stride + i, 1);
    Sums<T, kRows, Vectors> sums;
    for (int64_t k = 0; k < s.depth; ++k)
      sums.add(s.a + m * RowStride + k * DepthStride, RowStride, s.b + k * kPanel<T>, kLanes<T>);
    alignas(64) T tile[kRows][kPanel<T>];
    sums.write(tile[0], kPanel<T>, kLanes<T>);
    for (int64_t r = 0; r < rows; ++r, out += s.out_stride) {
      const T* start = s.start ? s.start + (m + r) * s.start_stride : nullptr;
      int64_t i = 0;
      for (; i + kLanes<T> <= s.columns; i += kLanes<T>)
        store(out + i, start ? load(tile[r] + i) + load(start + i) : load(tile[r] + i));
      for (; i < s.columns; ++i) out[i] = start ? tile[r][i] + start[i] : tile[r][i];
    }
  }
}

template <class T>
void multiply_block(const Product<T>& p, int64_t m, int64_t rows, int64_t n_begin, int64_t n_end) {
  auto& scratch = thread_scratch<ProductScratch<T>>();
  constexpr int64_t kRowsPitch = (kBlockRows + 15) / 16 * 16;
  const bool by_row = p.a.depth_stride == 1;
  for (int64_t k = 0; k == 0 || k < p.k; k += kBlockDepth) {
    const int64_t depth = lesser(kBlockDepth, p.k - k);
    if (depth)
      map_lines(p.a.mapping, p.a.data, lines_of(p.a, m, rows, k, depth), scratch.a,
                by_row ? kBlockDepth : kRowsPitch);
    for (int64_t n = n_begin; n < n_end; n += kPanel<T>) {
      const int64_t columns = lesser<int64_t>(kPanel<T>, n_end - n);
      if (depth) pack_panel(p.b, n, columns, k, depth, scratch.b);
      T* out = p.out + m * p.n + n;
      const T* so_far = k ? out : p.bias ? p.bias + n : nullptr;
      const bool last = n + kPanel<T> >= n_end;
      const int64_t next_n = last ? n_begin : n + kPanel<T>, next_k = last ? k + depth : k;
      const Lines next = lines_of(p.b, next_n, lesser<int64_t>(kPanel<T>, n_end - next_n), next_k,
                                  lesser(kBlockDepth, p.k - next_k));
      const Strip<T> strip{rows,        columns, depth, scratch.a, scratch.b, so_far,
                           k ? p.n : 0, out,     p.n,   p.b.data,  next};
      if (by_row)
        multiply_strip<T, kVectors, kBlockDepth, 1>(strip);
      else
        multiply_strip<T, kVectors, 1, kRowsPitch>(strip);
      if (k + depth == p.k && p.mapping.map != Map::kNone)
        map_lines(p.mapping, p.out, {rows, columns, m * p.n + n, p.n}, out, p.n);
    }
  }
}

template <class T>
void run(const Product<T>& p) {
  // Cut the output into blocks that fit the cache, and on until the threads get equal shares.
  const int64_t row_groups = ceil_div<int64_t>(p.m, kRows);
  const int64_t panels = ceil_div<int64_t>(p.n, kPanel<T>);
  int64_t down = ceil_div(p.m, kBlockRows), across = ceil_div(p.n, kBlockColumns);
  const double work = double(p.m + 32) * p.n * p.k;
  const int64_t threads = int64_t(lesser<double>(thread_count(), 1 + work / 1e6));
  while (down * across < 4 * threads && down * across % threads) {
    const bool wide = p.n / across > p.m / down && panels >= 2 * (across + 1);
    if (!wide && down < row_groups)
      ++down;
    else if (across < panels)
      ++across;
    else
      break;
  }
  share_tasks(down * across, [&](int64_t task) {
    const auto row = [&](int64_t i) { return lesser(p.m, row_groups * i / down * kRows); };
    const auto column = [&](int64_t j) { return lesser(p.n, panels * j / across * kPanel<T>); };
    const int64_t i = task / across, j = task % across;
    multiply_block(p, row(i), row(i + 1) - row(i), column(j), column(j + 1));
  });
}
