// The two kernels of a decoding step. Both are bound by reading the weights or the cache once.
#include <cmath>
#include <cstdlib>

#include "kernels.h"
#include "team.h"

namespace rlkern {
namespace {

constexpr int kLanes = RLKERN_LANES, kOutputs = 6;

// Not std::vector, whose functions the linker could take from a wider instruction set's build.
struct Scratch {
  explicit Scratch(int64_t floats) : data(new float[floats]()) {}
  ~Scratch() { delete[] data; }
  float* data;
};

// kOutputs outputs of kVectors * kLanes rows. The lanes are rows, so the weights stay as they
// are stored: a library product spends longer repacking them than multiplying so few rows.
template <int kVectors>
void product_tile(const Product& job, const float* columns, int64_t row, int64_t output) {
  const float* weights[kOutputs];
  for (int o = 0; o < kOutputs; ++o)
    weights[o] = job.weight + (output + o < job.outputs ? output + o : output) * job.inputs;
  const float* next = weights[0] + kOutputs * job.inputs;
  Floats sums[kOutputs][kVectors] = {};
  for (int64_t i = 0; i < job.inputs; ++i) {
    __builtin_prefetch(next + i * kOutputs);
    Floats x[kVectors];
    RLKERN_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = widen(columns + (i * kVectors + v) * kLanes);
    RLKERN_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      RLKERN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[o][v] += x[v] * weights[o][i];
    }
  }
  float tile[kOutputs][kVectors * kLanes];
  RLKERN_UNROLL
  for (int o = 0; o < kOutputs; ++o) {
    RLKERN_UNROLL
    for (int v = 0; v < kVectors; ++v) narrow(tile[o] + v * kLanes, sums[o][v]);
  }
  for (int r = 0; r < kVectors * kLanes && row + r < job.rows; ++r)
    for (int o = 0; o < kOutputs && output + o < job.outputs; ++o)
      job.out[(row + r) * job.outputs + output + o] = tile[o][r];
}

float dot(const float* a, const float* b, int64_t count) {
  Floats sum = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += widen(a + i) * widen(b + i);
  float total = Team::sum(sum);
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

// Scores become unnormalised probabilities, whose sum is returned. `scores` has a spare vector.
float exponentiate(float* scores, int64_t count) {
  float top = scores[0];
  for (int64_t i = 1; i < count; ++i) top = scores[i] > top ? scores[i] : top;
  Floats sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats gap = (widen(scores + i) - top) / kLn2;
    const Floats p = (Team::columns(i) < static_cast<int>(count)) & ~(gap < -100.f) ? Team::exp2(gap) : 0.f;
    narrow(scores + i, p);
    sum += p;
  }
  return Team::sum(sum);
}

void attend_row(const Paged& job, int64_t row, float* scores, int64_t stride) {
  const int32_t* slots = job.table + job.lines[row] * job.width;
  const int64_t length = job.positions[row] + 1, depth = job.depth, heads = job.heads;
  const int64_t slot_size = job.key_heads * depth, group = heads / job.key_heads;
  const float* q = job.q + row * heads * depth;
  float* __restrict out = job.out + row * heads * depth;
  for (int64_t t = 0; t < length; ++t) {
    const float* key = job.keys + slots[t] * slot_size;
    for (int64_t h = 0; h < heads; key += depth)
      for (int64_t g = 0; g < group; ++g, ++h)
        scores[h * stride + t] = job.scale * dot(q + h * depth, key, depth);
  }
  for (int64_t h = 0; h < heads; ++h) {
    const float* p = scores + h * stride;
    const float* values = job.values + h / group * depth;
    const float total = exponentiate(scores + h * stride, length);
    int64_t d = 0;
    for (; d + Team::kPack <= depth; d += Team::kPack) {
      Floats sums[Team::kParts] = {};
      for (int64_t t = 0; t < length; ++t) {
        RLKERN_UNROLL
        for (int i = 0; i < Team::kParts; ++i)
          sums[i] += p[t] * widen(values + slots[t] * slot_size + d + i * kLanes);
      }
      for (int i = 0; i < Team::kParts; ++i) narrow(out + h * depth + d + i * kLanes, sums[i] / total);
    }
    for (; d < depth; ++d) {
      float sum = 0;
      for (int64_t t = 0; t < length; ++t) sum += p[t] * values[slots[t] * slot_size + d];
      out[h * depth + d] = sum / total;
    }
  }
}

}  // namespace

template <>
void run<RLKERN_LANES>(const Product& job, int threads) {
  constexpr int64_t kRows = 2 * kLanes;
  const auto narrow_tile = [&](int64_t row) { return job.rows - row <= kLanes; };
  const Scratch columns((job.rows + kRows) * job.inputs);
  for (int64_t r = 0; r < job.rows; ++r) {
    const int64_t first = r - r % kRows, width = narrow_tile(first) ? kLanes : kRows;
    float* to = columns.data + first * job.inputs + r - first;
    for (int64_t i = 0; i < job.inputs; ++i) to[i * width] = job.x[r * job.inputs + i];
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t output = 0; output < job.outputs; output += kOutputs)
    for (int64_t row = 0; row < job.rows; row += kRows)
      (narrow_tile(row) ? product_tile<1> : product_tile<2>)(job, columns.data + row * job.inputs,
                                                             row, output);
}

template <>
void run<RLKERN_LANES>(const Paged& job, int threads) {
#pragma omp parallel num_threads(threads)
  {
    const int64_t stride = job.width + kLanes;
    const Scratch scores(job.heads * stride);
#pragma omp for schedule(dynamic)
    for (int64_t row = 0; row < job.rows; ++row) attend_row(job, row, scores.data, stride);
  }
}

}  // namespace rlkern
