// rlkern._cuda
#include <stdexcept>
#include <string>

#include "../bind.h"
#include "rows.h"

PYBIND11_MODULE(_cuda, module) {
  rlkern::bind_job(module);
  module.def("run", [](const rlkern::Job& job, int device, uintptr_t stream) {
    if (const char* error = rlkern::launch_rows(job, device, stream))
      throw std::runtime_error(std::string("rlkern's CUDA kernel did not launch: ") + error);
  });
}
