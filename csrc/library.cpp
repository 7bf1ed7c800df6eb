// The one translation unit. setup.py compiles it once for each instruction set.
#include <new>

#include "ampmigrate.h"
#include "deform_backward.h"
#include "deform_forward.h"
#include "focal_loss.h"

namespace {

template <class Kernel>
int status_of(Kernel kernel) {
  try {
    kernel();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

int ampmigrate_focal_forward(const ampmigrate_threads* threads, const ampmigrate_focal* task,
                             float* loss) {
  return status_of([&] { focal_loss<Focal::loss>(*threads, *task, nullptr, 0, loss); });
}

int ampmigrate_focal_backward(const ampmigrate_threads* threads, const ampmigrate_focal* task,
                              const float* grad, int64_t grad_step, float* d_logits) {
  return status_of([&] { focal_loss<Focal::slope>(*threads, *task, grad, grad_step, d_logits); });
}

int ampmigrate_deform_forward(const ampmigrate_threads* threads, const ampmigrate_deform* task,
                              const float* bias, float* output) {
  return status_of([&] { deform_forward(*threads, Deform(*task), bias, output); });
}

int ampmigrate_deform_backward(const ampmigrate_threads* threads, const ampmigrate_deform* task,
                               const float* grad, float* d_input, float* d_offset, float* d_weight,
                               float* d_mask) {
  return status_of([&] {
    deform_backward(*threads, Deform(*task), grad, {d_input, d_offset, d_weight, d_mask});
  });
}
