#include "blocks.h"
#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define VECTORS 4
#define TARGET
#define OPAQUE(x) __asm__("" : "+w"(x))
#define WORK NK(work_neon)
#define SUM NK(sum_neon)
#include "vector.h"

INLINE vf madd(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf root(vf x) { return (vf)vsqrtq_f32((float32x4_t)x); }

INLINE uint32_t crc32_word(uint32_t state, uint32_t word) {
    __asm__(".arch_extension crc\n\tcrc32cw %w0, %w0, %w1" : "+r"(state) : "r"(word));
    return state;
}

INLINE uint64_t crc32_pair(uint64_t state, uint64_t words) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(words));
    return state;
}

#include "portable.h"
#include "product.h"
#endif
