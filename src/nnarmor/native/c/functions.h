/* What the steps in graph.h are written with. All of it gives the same bits on every machine. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define STEP __attribute__((target_clones("avx2", "default"))) static void
#else
#define STEP static void
#endif
#define FUNCTION static inline __attribute__((always_inline, unused))

/* All three keep a NaN. */
#define MOST(a, b) ((b) > (a) || (b) != (b) ? (b) : (a))
#define LEAST(a, b) ((b) < (a) || (b) != (b) ? (b) : (a))
#define CLAMP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))

FUNCTION float power_of_two(int32_t exponent) {
    const uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* e^x = 2^n e^r, with e^r by its series. It has no branch, so that a loop over it can use vectors. */
FUNCTION float exponential(float x) {
    const float low = x > -104.0f ? x : -104.0f, held = low < 89.0f ? low : 89.0f;
    const float n = (held * 1.44269504f + 12582912.0f) - 12582912.0f;
    const float r = (held - n * 0.693359375f) + n * 2.12194440e-4f;
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const float series = 1 + (r + r * r * (0.5f + r * (1.0f / 6 + r * tail)));
    const int32_t half = (int32_t)n / 2;
    return x != x ? x : series * power_of_two(half) * power_of_two((int32_t)n - half);
}

FUNCTION double softplus(double x) { return x > 30 ? x : log1p(exp(x)); }

/* Rounds to even. A NaN becomes the lowest code. */
FUNCTION int32_t quantised(float x, int32_t zero, int32_t low, int32_t high) {
    const float least = (float)(low - zero), most = (float)(high - zero);
    const float above = x > least ? x : least, held = above < most ? above : most;
    return (int32_t)((held + 12582912.0f) - 12582912.0f) + zero;
}
