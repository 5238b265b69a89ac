// The CPU kernels. Each .cpp file defines its own for one vector width, RLKERN_LANES.
#pragma once

#include "../job.h"

namespace rlkern {

// Both have [rows, vocab] logits, and `results` is [rows, 2]. A `scale` of 0 writes no gradient.
struct Divergence {
  int dtype;
  int64_t rows;
  int vocab;
  void* student;
  const void* teacher;
  int64_t stride;
  float* results;
  float inner, outer, teacher_inner, teacher_outer, beta, scale;
};

// out [rows, outputs] = x [rows, inputs] weight^T, in fp32.
struct Matmul {
  const float *x, *weight;
  float* out;
  int64_t rows, inputs, outputs;
};

// out [rows, size] = x / sqrt(mean(x^2) + eps) * weight, in fp32.
struct Norm {
  const float *x, *weight;
  float* out;
  int64_t rows, size;
  float eps;
};

// [rows, heads, depth], dense along the depth alone.
struct Heads {
  const float* data;
  int64_t row_stride, head_stride;
  __attribute__((always_inline)) const float* at(int64_t row, int64_t head) const {
    return data + row * row_stride + head * head_stride;
  }
};

// `attend` of rlkern/kernels/attention/reference.py, in fp32. What a layer lacks is 0 or null.
struct Paged {
  Heads q, k, v;
  float *keys, *values;
  const int32_t* table;
  const int64_t *lines, *positions;
  const float* sinks;
  float* out;
  int64_t rows, heads, key_heads, depth, width, window, chunk;
  float scale, softcap;
};

template <int kLanes> void run(const Job& job, int threads);
template <int kLanes> void run(const Divergence& job, int threads);
template <int kLanes> void run(const Matmul& job, int threads);
template <int kLanes> void run(const Norm& job, int threads);
template <int kLanes> void run(const Paged& job, int threads);

#define RLKERN_DECLARE(lanes)                          \
  template <> void run<lanes>(const Job&, int);        \
  template <> void run<lanes>(const Divergence&, int); \
  template <> void run<lanes>(const Matmul&, int);     \
  template <> void run<lanes>(const Norm&, int);       \
  template <> void run<lanes>(const Paged&, int);
RLKERN_DECLARE(4)
RLKERN_DECLARE(8)
RLKERN_DECLARE(16)

}  // namespace rlkern
