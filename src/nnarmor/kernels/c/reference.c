/* Plain C, lane by lane. It defines the result, and with NEON's tile, NEON's signatures too. */
#include <math.h>

#ifndef NK_REFERENCE_LANES
#define NK_REFERENCE_LANES 4
#endif
#define LANES NK_REFERENCE_LANES
#define VECTORS 4
#define TARGET
#define OPAQUE(x) __asm__("" : "+m"(x))
#define WORK NK(work_reference)
#define SUM NK(sum_reference)
#include "vector.h"

FUNCTION vf lanes_madd(vf a, vf b, vf c) {
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

FUNCTION uint32_t plain_crc(uint32_t state, uint32_t word) { return nk_crc_bits(state, word, 32); }

INLINE vf madd(vf a, vf b, vf c) { return lanes_madd(a, b, c); }
INLINE vf root(vf x) {
    for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}
INLINE uint32_t crc32_word(uint32_t state, uint32_t word) { return plain_crc(state, word); }
INLINE uint64_t crc32_pair(uint64_t state, uint64_t words) {
    return plain_crc(plain_crc((uint32_t)state, (uint32_t)words), (uint32_t)(words >> 32));
}

#include "portable.h"
#include "product.h"
