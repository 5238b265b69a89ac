// The kernels of a decoding step, which has few rows: a matmul, attention over a cache, and a norm.
#include <cmath>

#include "kernels.h"
#include "team.h"

namespace rlkern {
namespace {

constexpr int kLanes = RLKERN_LANES, kOutputs = 6, kSlice = 32;

// kOutputs outputs of kVectors * kLanes rows. The lanes are rows, so the weights stay as they
// are stored: a library matmul spends longer repacking them than multiplying so few rows.
template <int kVectors>
void matmul_tile(const Matmul& job, const float* columns, int64_t row, int64_t output) {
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

// Lane i is the sum of parts[i].
RLKERN_INLINE Floats lane_sums(const Floats (&parts)[kLanes]) {
#if defined(__AVX2__) && RLKERN_LANES == 8
  const auto fours = [](const Floats* x) {
    return _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  };
  const __m256 low = fours(parts), high = fours(parts + 4);
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
  Floats sums;
  for (int i = 0; i < kLanes; ++i) sums[i] = Team::sum(parts[i]);
  return sums;
#endif
}

// kLanes tokens of a row in one pool. Past the row's end, its last token stands in.
struct Tile {
  Tile(const float* pool, const int32_t* slots, int64_t start, int64_t count, int64_t slot_size) {
    for (int i = 0; i < kLanes; ++i)
      tokens[i] = pool + slots[start + i < count ? start + i : count - 1] * slot_size;
  }
  // The slots are scattered, so the hardware cannot guess them.
  void prefetch(int64_t from, int64_t to) const {
    for (int64_t at = from; at < to; at += 16)
      for (int i = 0; i < kLanes; ++i) __builtin_prefetch(tokens[i] + at);
  }
  const float* tokens[kLanes];
};

// The query's dot product with each token's key, which starts at `offset` in the token's slot.
RLKERN_INLINE Floats dots(const float* q, const Tile& keys, int64_t offset, int64_t depth) {
  Floats parts[kLanes] = {};
  int64_t d = 0;
  for (; d + kLanes <= depth; d += kLanes) {
    RLKERN_UNROLL
    for (int i = 0; i < kLanes; ++i) parts[i] += widen(q + d) * widen(keys.tokens[i] + offset + d);
  }
  Floats sums = lane_sums(parts);
  for (; d < depth; ++d)
    for (int i = 0; i < kLanes; ++i) sums[i] += q[d] * keys.tokens[i][offset + d];
  return sums;
}

RLKERN_INLINE void add_values(float* __restrict out, const float* __restrict p, const Tile& values,
                              int64_t offset, int64_t depth) {
  int64_t d = 0;
  for (; d + kLanes <= depth; d += kLanes) {
    Floats sums[2] = {widen(out + d), {}};
    RLKERN_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i % 2] += p[i] * widen(values.tokens[i] + offset + d);
    narrow(out + d, sums[0] + sums[1]);
  }
  for (; d < depth; ++d)
    for (int i = 0; i < kLanes; ++i) out[d] += p[i] * values.tokens[i][offset + d];
}

// In place, with `sink` as one more score. The scores fill whole vectors, whose spare lanes become 0.
void softmax(float* scores, int64_t count, float sink) {
  Floats tops = sink - Floats{}, sum = {};
  for (int64_t i = 0; i < count; i += kLanes) tops = Team::larger(tops, widen(scores + i));
  const float top = Team::max(tops);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats gap = (widen(scores + i) - top) / kLn2;
    const Ints counts = (Team::columns(i) < static_cast<int>(count)) & ~(gap < -100.f);
    const Floats p = counts ? Team::exp2(gap) : 0.f;
    narrow(scores + i, p);
    sum += p;
  }
  const float share = 1 / (Team::sum(sum) + expf(sink - top));
  for (int64_t i = 0; i < count; i += kLanes) narrow(scores + i, widen(scores + i) * share);
}

void store_token(const Paged& job, int64_t row) {
  const int64_t slot = job.table[job.lines[row] * job.width + job.positions[row]];
  for (int64_t h = 0; h < job.key_heads; ++h) {
    const int64_t to = (slot * job.key_heads + h) * job.depth, bytes = job.depth * sizeof(float);
    std::memcpy(job.keys + to, job.k.at(row, h), bytes);
    std::memcpy(job.values + to, job.v.at(row, h), bytes);
  }
}

// Each pass takes a tile of tokens through all the heads, so it reads a slot once, front to back.
void attend_row(const Paged& job, int64_t row, float* scores, int64_t stride) {
  const int64_t position = job.positions[row], depth = job.depth, heads = job.heads;
  int64_t count = job.chunk ? position % job.chunk + 1 : position + 1;
  if (job.window && job.window < count) count = job.window;
  const int32_t* slots = job.table + job.lines[row] * job.width + position + 1 - count;
  const int64_t slot_size = job.key_heads * depth, group = heads / job.key_heads;
  const auto each_tile = [&](const float* pool, const auto& visit) {
    for (int64_t t = 0; t < count; t += kLanes) {
      const Tile tile(pool, slots, t, count, slot_size);
      const Tile next(pool, slots, t + kLanes, count, slot_size);
      for (int64_t h = 0, offset = 0; h < heads; offset += depth) {
        next.prefetch(offset, offset + depth);
        for (int64_t g = 0; g < group; ++g, ++h) visit(tile, offset, h, scores + h * stride + t);
      }
    }
  };
  each_tile(job.keys, [&](const Tile& keys, int64_t offset, int64_t h, float* to) {
    narrow(to, job.scale * dots(job.q.at(row, h), keys, offset, depth));
    for (int i = 0; job.softcap && i < kLanes; ++i) to[i] = job.softcap * tanhf(to[i] / job.softcap);
  });
  for (int64_t h = 0; h < heads; ++h)
    softmax(scores + h * stride, count, job.sinks ? job.sinks[h] : -INFINITY);
  float* out = job.out + row * heads * depth;
  std::memset(out, 0, heads * depth * sizeof(float));
  each_tile(job.values, [&](const Tile& values, int64_t offset, int64_t h, const float* p) {
    add_values(out + h * depth, p, values, offset, depth);
  });
}

// Rows of x from `first` on become the lanes of `columns`, as matmul_tile reads them.
void transpose(const Matmul& job, int64_t first, int64_t width, int64_t input, float* columns) {
  const int64_t stop = input + kSlice < job.inputs ? input + kSlice : job.inputs;
  for (int64_t r = 0; r < width; ++r) {
    const float* from = job.x + (first + r < job.rows ? first + r : first) * job.inputs;
    for (int64_t i = input; i < stop; ++i) columns[i * width + r] = from[i];
  }
}

}  // namespace

template <>
void run<RLKERN_LANES>(const Matmul& job, int threads) {
  constexpr int64_t kRows = 2 * kLanes;
  const auto narrow_tile = [&](int64_t row) { return job.rows - row <= kLanes; };
  const Scratch columns((job.rows + kRows) * job.inputs);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t input = 0; input < job.inputs; input += kSlice)
      for (int64_t row = 0; row < job.rows; row += kRows)
        transpose(job, row, narrow_tile(row) ? kLanes : kRows, input, columns.data + row * job.inputs);
#pragma omp for schedule(static) nowait
    for (int64_t output = 0; output < job.outputs; output += kOutputs)
      for (int64_t row = 0; row < job.rows; row += kRows)
        (narrow_tile(row) ? matmul_tile<1> : matmul_tile<2>)(job, columns.data + row * job.inputs,
                                                             row, output);
  }
}

template <>
void run<RLKERN_LANES>(const Norm& job, int) {
  const int64_t size = job.size;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* x = job.x + row * size;
    Floats squares = {};
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) squares += widen(x + i) * widen(x + i);
    float sum = Team::sum(squares);
    for (; i < size; ++i) sum += x[i] * x[i];
    const float scale = 1 / sqrtf(sum / size + job.eps);
    for (i = 0; i < size; ++i) job.out[row * size + i] = x[i] * scale * job.weight[i];
  }
}

template <>
void run<RLKERN_LANES>(const Paged& job, int threads) {
  for (int64_t row = 0; row < job.rows; ++row) store_token(job, row);
#pragma omp parallel num_threads(threads)
  {
    const int64_t stride = job.width + kLanes;
    const Scratch scores(job.heads * stride);
#pragma omp for schedule(dynamic) nowait
    for (int64_t row = 0; row < job.rows; ++row) attend_row(job, row, scores.data, stride);
  }
}

}  // namespace rlkern
