// softmax.h on a GPU: a block per row.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "rows.h"
#include "team.cuh"

namespace rlkern {
namespace {

constexpr int kThreads = 512;

template <class T, bool kCapped, Op kOp>
__global__ void __launch_bounds__(kThreads) rows_kernel(const Job job) {
  run_row<Block<kThreads>, T, kCapped, kOp>(job, blockIdx.x);
}

struct Launcher {
  template <class T, bool kCapped, Op kOp>
  static void launch(const Job& job, cudaStream_t stream) {
    rows_kernel<T, kCapped, kOp><<<static_cast<unsigned>(job.rows), kThreads, 0, stream>>>(job);
  }
};

}  // namespace

const char* launch_rows(const Job& job, int device, uintptr_t stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    dispatch<Launcher, __nv_bfloat16, __half>(job, reinterpret_cast<cudaStream_t>(stream));
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace rlkern
