#include "blocks.h"
#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define VECTORS 2
#define TARGET __attribute__((target("avx2,fma,sse4.2")))
#define OPAQUE(x) __asm__("" : "+x"(x))
#define HAS_CARRYLESS __builtin_cpu_supports("vpclmulqdq")
#define WORK NK(work_avx2)
#define SUM NK(sum_avx2)
#include "vector.h"

INLINE vf madd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf at_least(vf bound, vf x) { return _mm256_max_ps(bound, x); }
INLINE vf at_most(vf bound, vf x) { return _mm256_min_ps(bound, x); }
INLINE vf root(vf x) { return _mm256_sqrt_ps(x); }
INLINE uint32_t crc32_word(uint32_t state, uint32_t word) { return _mm_crc32_u32(state, word); }
INLINE uint64_t crc32_pair(uint64_t state, uint64_t words) { return _mm_crc32_u64(state, words); }
INLINE vf gather(const float *base, vi index, vi mask) {
    return _mm256_mask_i32gather_ps(splat(0), base, (__m256i)index, (vf)mask, 4);
}
INLINE vf quads(const float *p, size_t stride) { return _mm256_loadu2_m128(p + stride, p); }

#include "product.h"
#endif
