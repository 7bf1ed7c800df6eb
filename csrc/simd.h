// Vectors of the widest size that the compiler's target has, in GCC's and Clang's portable syntax.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#define INLINE inline __attribute__((always_inline))

typedef float Floats4 __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <class T>
constexpr int lanes_of = sizeof(T) / sizeof(float);

template <class T = Floats>
INLINE T load(const float* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(float* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

template <class T>
INLINE float sum_of(T value) {
  if constexpr (lanes_of<T> == 1) {
    return value;
  } else {
    Floats4 quarters[lanes_of<T> / 4];
    std::memcpy(quarters, &value, sizeof value);
    Floats4 total = quarters[0];
    for (int i = 1; i < lanes_of<T> / 4; ++i) total += quarters[i];
    total += Floats4{total[2], total[3], total[0], total[1]};
    return total[0] + total[1];
  }
}

// exp(x) for x <= 0. What would be subnormal is 0, and NaN stays NaN.
INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  Floats shifted = x * 1.44269504f + kRounder;
  Floats twos = shifted - kRounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * r + term;
  Floats result = series * (Floats)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Floats{} : result;
}

// 2 atanh(t) for 0 <= t <= 1/3. That is log(1 + e) where t = e / (2 + e).
INLINE Floats twice_atanh(Floats t) {
  Floats square = t * t, series = splat(2.f / 13);
  for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = series * square + term;
  return series * t;
}
