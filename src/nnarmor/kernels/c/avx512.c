#include "blocks.h"
#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define VECTORS 4
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,sse4.2")))
#define OPAQUE(x) __asm__("" : "+v"(x))
#define HAS_CARRYLESS __builtin_cpu_supports("vpclmulqdq")
#define WORK NK(work_avx512)
#define SUM NK(sum_avx512)
#include "vector.h"

INLINE vf madd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf bound, vf x) { return _mm512_max_ps(bound, x); }
INLINE vf at_most(vf bound, vf x) { return _mm512_min_ps(bound, x); }
INLINE vf root(vf x) { return _mm512_sqrt_ps(x); }
INLINE uint32_t crc32_word(uint32_t state, uint32_t word) { return _mm_crc32_u32(state, word); }
INLINE uint64_t crc32_pair(uint64_t state, uint64_t words) { return _mm_crc32_u64(state, words); }
INLINE vf gather(const float *base, vi index, vi mask) {
    return _mm512_mask_i32gather_ps(splat(0), _mm512_movepi32_mask((__m512i)mask), (__m512i)index, base, 4);
}
INLINE vf quads(const float *p, size_t stride) {
    vf x = _mm512_insertf32x4(_mm512_broadcast_f32x4(_mm_loadu_ps(p)), _mm_loadu_ps(p + stride), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(x, _mm_loadu_ps(p + 2 * stride), 2), _mm_loadu_ps(p + 3 * stride), 3);
}

#include "product.h"
#endif
