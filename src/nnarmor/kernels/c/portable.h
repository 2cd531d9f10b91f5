/* Operations in plain C. The two bounds treat a signed zero as x86 does, so that results agree bit for bit. */

INLINE vf choose(vi first, vf a, vf b) { return (vf)(((vi)a & first) | ((vi)b & ~first)); }
INLINE vf at_least(vf bound, vf x) { return choose(bound > x, bound, x); }
INLINE vf at_most(vf bound, vf x) { return choose(bound < x, bound, x); }

INLINE vf gather(const float *base, vi index, vi mask) {
    vf found;
    for (int i = 0; i < LANES; i++) found[i] = mask[i] ? base[index[i]] : 0;
    return found;
}

INLINE vf quads(const float *p, size_t stride) {
    vf x = {0};
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = p[i / 4 * stride + i % 4];
    return x;
}
