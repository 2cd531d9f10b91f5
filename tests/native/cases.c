/* Stands in for model.c, so that many graphs can be built as one library. */
#include "functions.h"
#include "kernel.h"
#include "model.h"

#undef STEP
#define STEP static void

typedef struct {
    const char *layer;
    nk_shape shape;
    int repeats, diagnostic;
    ptrdiff_t weights, bias;
    unsigned weight_signature;
} product_info;

typedef struct {
    const unsigned char *weights;
    unsigned char *arena;
    void **inputs;
    const product_info *products;
} lane_state;

static void multiply(lane_state *lane, int index, const void *x, const void *residual, void *y) {
    static _Alignas(64) float workspace[1 << 18];
    const product_info *p = &lane->products[index];
    const nk_machine machine = {nk_best_instructions(), NULL, workspace, 0};
    const nk_shape *s = &p->shape;
    for (int i = 0; i < p->repeats; i++) {
        const nk_operands o = {(const float *)x + i * s->groups * s->channels * s->height * s->width,
                               (const float *)(lane->weights + p->weights),
                               p->bias < 0 ? NULL : (const float *)(lane->weights + p->bias), residual,
                               (float *)y + i * s->groups * s->filters * s->out_height * s->out_width};
        nk_multiply(&machine, s, &o);
    }
}

#define COUNT(table) (sizeof table / sizeof *table)

/* `arrays` holds the weights, the arena, the inputs and then the outputs. */
#define CASE(n) \
    void case_##n(void **arrays) { \
        lane_state lane = {arrays[0], arrays[1], arrays + 2, c##n##_PRODUCT}; \
        c##n##_run_steps(&lane); \
        for (size_t i = 0; i < COUNT(c##n##_OUTPUTS); i++) \
            memcpy(arrays[2 + COUNT(c##n##_INPUTS) + i], c##n##_result(&lane, i), c##n##_OUTPUTS[i].bytes); \
    }

#include "cases.h"
