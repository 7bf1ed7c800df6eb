/* The C interface of the CPU kernels, mirrored by compat/ops/_backends/cpp.py.
 *
 * It uses nothing of torch or Python, so one build serves every version of both. The caller has
 * checked the shapes. Tensors are fp32, non-empty and contiguous unless strides are given.
 * Each function returns 0, or 1 if it ran out of memory. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct {
  int64_t count;
  /* GOMP_parallel of an OpenMP runtime whose threads to borrow, or null to start our own. */
  void (*openmp_parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
} ampmigrate_threads;

typedef struct {
  int64_t rows, classes;
  float gamma, alpha;
  const float* logits;
  const int64_t* targets;
} ampmigrate_focal;

typedef struct {
  int64_t batch, channels, height, width;
  int64_t image_stride, channel_stride, pixel_stride; /* of the input */
  int64_t outputs, group_channels, kernel_h, kernel_w;
  int64_t offset_batch, offset_channels, out_h, out_w;
  int64_t stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  const float *input, *offset, *weight;
  const float* mask; /* may be null */
} ampmigrate_deform;

int ampmigrate_focal_forward(const ampmigrate_threads*, const ampmigrate_focal*, float* loss);

/* grad_step is 1, or 0 if one number is the gradient of every element. */
int ampmigrate_focal_backward(const ampmigrate_threads*, const ampmigrate_focal*, const float* grad,
                              int64_t grad_step, float* d_logits);

/* bias may be null. */
int ampmigrate_deform_forward(const ampmigrate_threads*, const ampmigrate_deform*,
                              const float* bias, float* output);

/* Overwrites each gradient that is not null. */
int ampmigrate_deform_backward(const ampmigrate_threads*, const ampmigrate_deform*,
                               const float* grad, float* d_input, float* d_offset, float* d_weight,
                               float* d_mask);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
