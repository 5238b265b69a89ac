// The CPU kernels. Each .cpp file defines its own for one vector width, RLKERN_LANES.
#pragma once

#include "../job.h"

namespace rlkern {

// out [rows, outputs] = x [rows, inputs] weight^T, in fp32.
struct Product {
  const float *x, *weight;
  float* out;
  int64_t rows, inputs, outputs;
};

// One decoding step of rlkern/kernels/attention/reference.py, in fp32.
struct Paged {
  const float *q, *keys, *values;
  const int32_t* table;
  const int64_t *lines, *positions;
  float* out;
  int64_t rows, heads, key_heads, depth, width;
  float scale;
};

template <int kLanes> void run(const Job& job, int threads);
template <int kLanes> void run(const Product& job, int threads);
template <int kLanes> void run(const Paged& job, int threads);

#define RLKERN_DECLARE(lanes)                       \
  template <> void run<lanes>(const Job&, int);     \
  template <> void run<lanes>(const Product&, int); \
  template <> void run<lanes>(const Paged&, int);
RLKERN_DECLARE(4)
RLKERN_DECLARE(8)
RLKERN_DECLARE(16)

}  // namespace rlkern
