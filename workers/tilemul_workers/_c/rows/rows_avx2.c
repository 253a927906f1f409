/* The row functions for AVX2. */
#if defined(__x86_64__)
#define TARGET TM_FOR_AVX2
#define ROW_LOOPS tm_row_loops_avx2
#define LANES 8
#define VECTOR_FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#include "row_loops.inc"
#endif
