/* What one build of the kernels holds. A native model has its own version of this file. */
#define NK(name) nk_##name
#define NK_DIAGNOSTICS 0x7fffffu /* one bit for each diagnostic that is compiled in */
