/* The row functions for NEON. */
#if defined(__aarch64__)
#define TARGET TM_FOR_NEON
#define ROW_LOOPS tm_row_loops_neon
#define LANES 4
#define VECTOR_FMA(a, b, c) (vector) vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b))
#include "row_loops.inc"
#endif
