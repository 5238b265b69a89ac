// The arguments of one row-kernel launch. rlkern/kernels/head/native.py checks them.
#pragma once

#include <cstdint>

namespace rlkern {

enum Op { kScore, kExponentiate, kGradient };
enum Dtype { kFloat32, kBfloat16, kFloat16 };

struct Stats {
  float logprob, entropy, shift, total, mean;
};

struct Job {
  int op, dtype;
  int64_t rows;
  int vocab;
  // Row r starts at logits + (r / length) * batch_stride + (r % length) * row_stride.
  const void* logits;
  int64_t length, batch_stride, row_stride;
  void* out;  // may be `logits`
  int64_t out_stride;
  const int64_t* targets;
  const float* picked;  // each row's target logit
  Stats* stats;
  const float* logprob_grad;
  const float* entropy_grad;
  float inner, outer;  // u = outer * tanh(inner * z), or outer * z when inner is 0
};

}  // namespace rlkern
