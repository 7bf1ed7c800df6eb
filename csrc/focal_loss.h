// Sigmoid focal loss. With z the logit of the wrong answer and s = sigmoid(z), the loss is
// weight * s^gamma * softplus(z). Every element is first computed as a negative, in one flat
// pass, and then each row's positive is put right.
#pragma once

#include <algorithm>

#include "memory.h"
#include "simd.h"
#include "threads.h"

enum class Focal { loss, slope };

template <Focal kWhat>
INLINE Floats focal_term(Floats z, float gamma) {
  Floats above = z > 0 ? z : Floats{}, below = z < 0 ? -z : Floats{};
  Floats e = exp_of_negative(z > 0 ? -z : z);
  Floats inverse = 1 / ((1 + e) * (2 + e));  // one division serves both quotients
  Floats log1p_e = twice_atanh(e * (1 + e) * inverse);
  Floats larger = (2 + e) * inverse, smaller = e * larger;
  Floats wrong = z > 0 ? larger : smaller, right = z > 0 ? smaller : larger;
  Floats focus = gamma == 2   ? wrong * wrong
                 : gamma == 0 ? splat(1)
                              : exp_of_negative(-gamma * (below + log1p_e));
  Floats entropy = above + log1p_e;
  return focus * (kWhat == Focal::loss ? entropy : wrong + gamma * right * entropy);
}

// result = weight * term(z), times `grad` if there is one.
template <Focal kWhat>
void focal_terms(const float* z, const float* grad, float weight, float gamma, int64_t count,
                 float* result) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats terms = weight * focal_term<kWhat>(load(z + i), gamma);
    store(result + i, grad ? terms * load(grad + i) : terms);
  }
  if (i == count) return;
  float last[kLanes] = {};
  std::copy(z + i, z + count, last);
  focal_terms<kWhat>(last, nullptr, weight, gamma, kLanes, last);
  for (int lane = 0; i < count; ++i, ++lane) result[i] = grad ? last[lane] * grad[i] : last[lane];
}

constexpr int64_t kFocalStrip = 128;  // rows

template <Focal kWhat>
void focal_strip(const ampmigrate_focal& task, int64_t first, int64_t rows, const float* grad,
                 float scale, float* result) {
  int64_t start = first * task.classes;
  focal_terms<kWhat>(task.logits + start, grad ? grad + start : nullptr, scale * (1 - task.alpha),
                     task.gamma, rows * task.classes, result + start);
  int64_t places[kFocalStrip], positives = 0;
  float terms[kFocalStrip];
  for (int64_t row = first; row < first + rows; ++row) {
    int64_t label = task.targets[row];
    if (label < 0) {
      clear(result + row * task.classes, task.classes);
    } else if (label > 0 && label <= task.classes) {
      places[positives] = row * task.classes + label - 1;
      terms[positives] = -task.logits[places[positives]];
      ++positives;
    }
  }
  if (!positives) return;
  float weight = scale * (kWhat == Focal::loss ? task.alpha : -task.alpha);
  focal_terms<kWhat>(terms, nullptr, weight, task.gamma, positives, terms);
  for (int64_t i = 0; i < positives; ++i)
    result[places[i]] = terms[i] * (grad ? grad[places[i]] : 1);
}

template <Focal kWhat>
void focal_loss(const ampmigrate_threads& threads, const ampmigrate_focal& task, const float* grad,
                int64_t grad_step, float* result) {
  float scale = grad && !grad_step ? *grad : 1;
  int64_t elements = task.rows * task.classes;
  prefer_huge_pages(result, elements);
  // Long runs, so that two threads seldom wait for the same new page.
  int64_t run = std::max<int64_t>(elements / (4 * threads.count), 1 << 14);
  int64_t rows = ceil_div(run, task.classes);
  for_each_task(threads, ceil_div(task.rows, rows), [&](int64_t part) {
    int64_t end = std::min(task.rows, (part + 1) * rows);
    for (int64_t row = part * rows; row < end; row += kFocalStrip)
      focal_strip<kWhat>(task, row, std::min(kFocalStrip, end - row), grad_step ? grad : nullptr,
                         scale, result);
  });
}
