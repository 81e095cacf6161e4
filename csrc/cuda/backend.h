// What joins the CUDA module to the kernels, which include no torch header.
#pragma once

#include <vector>

#include "../params.h"

namespace cfa {

using Stream = void*;  // a cudaStream_t

template <class T>
void launch(const MosaicForward<T>& p, Stream stream);
template <class T>
void launch(const MosaicBackward<T>& p, Stream stream);
template <class T>
void launch(const Product<T>& p, Stream stream);
template <class T>
void launch(const GateSum<T>& p, Stream stream);
template <class T>
void launch(const GateSumBackward<T>& p, Stream stream);
void launch(const Patches& p, Stream stream);
void launch(const Reconstruct& p, Stream stream);

// A compiled shape of the fused reconstruction.
struct Candidate {
  int block_rows, warps, stages, shared_bytes;
};

// Those that the current device can run, its default first.
std::vector<Candidate> candidates();

}  // namespace cfa
