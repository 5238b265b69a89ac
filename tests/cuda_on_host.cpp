// Stands in for csrc/cuda/rows.cu, so that the block's code runs without a GPU: each CUDA thread
// is an OS thread, and a shuffle is an exchange between two barriers. It serves fp32 only.
#include <barrier>
#include <thread>
#include <vector>

constexpr int kThreads = 64;
static thread_local struct { int x; } threadIdx;
static std::barrier<> barrier(kThreads);

#define __shared__ static

static void __syncthreads() { barrier.arrive_and_wait(); }

static float __shfl_xor_sync(unsigned, float value, int offset) {
  static float values[kThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ offset];
  __syncthreads();
  return value;
}

#include "../csrc/bind.h"
#include "../csrc/cuda/team.cuh"

struct Launcher {
  template <class T, bool kCapped, rlkern::Op kOp>
  static void launch(const rlkern::Job& job, int) {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < kThreads; ++thread)
      threads.emplace_back([&job, thread] {
        threadIdx.x = thread;
        for (int64_t row = 0; row < job.rows; ++row)
          rlkern::run_row<rlkern::Block<kThreads>, T, kCapped, kOp>(job, row);
      });
  }
};

PYBIND11_MODULE(cuda_on_host, module) {
  rlkern::bind_job(module);
  module.attr("lanes") = 1;
  module.def("run", [](const rlkern::Job& job, int, int) { rlkern::dispatch_cap<Launcher, float>(job, 0); });
}
