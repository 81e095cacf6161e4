// The gate-and-sum of proposals.

template <class T>
struct Gated {
  T value, scale, floor;  // the output; each gate counts as (gate + floor) * scale
};

// Rows are short (24 in the paper), so this steps by at most 32 bytes.
constexpr int kGateBytes = lesser(kVectorBytes, 32);

template <class T>
CFA_INLINE Gated<T> gate_row(const GateSum<T>& p, int64_t row) {
  constexpr int kStep = kGateBytes / sizeof(T);
  const T *proposals = p.proposals + row * p.count, *gates = p.gates + row * p.count;
  const T floor = p.normalise ? T(kGateFloor) : 0;
  Vector<T, kGateBytes> sums = {}, totals = {};
  int64_t k = 0;
  for (; k + kStep <= p.count; k += kStep) {
    const auto gate = load<T, kGateBytes>(gates + k) + floor;
    sums += gate * load<T, kGateBytes>(proposals + k);
    totals += gate;
  }
  T sum = 0, total = 0;
  CFA_UNROLL for (int i = 0; i < kStep; ++i) sum += sums[i], total += totals[i];
  for (; k < p.count; ++k) sum += (gates[k] + floor) * proposals[k], total += gates[k] + floor;
  const T scale = p.normalise ? 1 / total : 1;
  return {sum * scale, scale, floor};
}

template <class T>
void run(const GateSum<T>& p) {
  parallel(p.rows, grain_for(p.count), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) p.out[row] = gate_row(p, row).value;
  });
}

template <class T>
void run(const GateSumBackward<T>& p) {
  const GateSum<T>& f = p.forward;
  parallel(f.rows, grain_for(f.count), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Gated<T> gated = gate_row(f, row);
      const T grad = p.grad[row] * gated.scale, mean = f.normalise ? gated.value : 0;
      CFA_SIMD for (int64_t i = row * f.count; i < (row + 1) * f.count; ++i) {
        p.grad_proposals[i] = grad * (f.gates[i] + gated.floor);
        p.grad_gates[i] = grad * (f.proposals[i] - mean);
      }
    }
  });
}
