// The gate-and-sum of proposals. Eight lanes share a row, so each load fills a 32-byte sector.
#include "common.cuh"

namespace cfa {
namespace {

constexpr int kLanes = 8;

template <class T, bool Backward>
__global__ void gate_sum_kernel(GateSumBackward<T> p) {
  const GateSum<T>& f = p.forward;
  const int64_t row = thread_index() / kLanes, first = row * f.count + threadIdx.x % kLanes;
  const int64_t end = row < f.rows ? (row + 1) * f.count : 0;  // spare lanes still shuffle
  const T floor = f.normalise ? T(kGateFloor) : 0;
  T sum = 0, total = 0;
  for (int64_t i = first; i < end; i += kLanes) {
    const T gate = f.gates[i] + floor;
    sum += gate * f.proposals[i];
    total += gate;
  }
  const T scale = f.normalise ? 1 / group_sum<kLanes>(total) : 1;
  const T value = group_sum<kLanes>(sum) * scale;
  if (row >= f.rows) return;
  if constexpr (Backward) {
    const T grad = p.grad[row] * scale, mean = f.normalise ? value : 0;
    for (int64_t i = first; i < end; i += kLanes) {
      const T gate = f.gates[i] + floor, proposal = f.proposals[i];
      p.grad_proposals[i] = grad * gate;
      p.grad_gates[i] = grad * (proposal - mean);
    }
  } else if (threadIdx.x % kLanes == 0) {
    f.out[row] = value;
  }
}

}  // namespace

template <class T>
void launch(const GateSum<T>& p, Stream stream) {
  launch_threads(gate_sum_kernel<T, false>, p.rows * kLanes, stream, GateSumBackward<T>{p});
}

template <class T>
void launch(const GateSumBackward<T>& p, Stream stream) {
  launch_threads(gate_sum_kernel<T, true>, p.forward.rows * kLanes, stream, p);
}

template void launch(const GateSum<float>&, Stream);
template void launch(const GateSum<double>&, Stream);
template void launch(const GateSumBackward<float>&, Stream);
template void launch(const GateSumBackward<double>&, Stream);

}  // namespace cfa
