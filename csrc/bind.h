// The Python class `Job`, which both extension modules expose. Tensors arrive as addresses.
#pragma once

#include <pybind11/pybind11.h>

#include "job.h"

namespace rlkern {

inline void bind_job(pybind11::module_& module) {
  pybind11::class_<Job>(module, "Job", pybind11::module_local())
      .def(pybind11::init([](int op, int dtype, int64_t rows, int vocab, uintptr_t logits,
                             int64_t length, int64_t batch_stride, int64_t row_stride,
                             uintptr_t out, int64_t out_stride, uintptr_t targets,
                             uintptr_t picked, uintptr_t stats, uintptr_t logprob_grad,
                             uintptr_t entropy_grad, float inner, float outer) {
        return Job{op, dtype, rows, vocab,
                   reinterpret_cast<const void*>(logits), length, batch_stride, row_stride,
                   reinterpret_cast<void*>(out), out_stride,
                   reinterpret_cast<const int64_t*>(targets),
                   reinterpret_cast<const float*>(picked),
                   reinterpret_cast<Stats*>(stats),
                   reinterpret_cast<const float*>(logprob_grad),
                   reinterpret_cast<const float*>(entropy_grad),
                   inner, outer};
      }));
}

}  // namespace rlkern
