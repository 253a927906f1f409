/* The row functions for AVX-512. */
#if defined(__x86_64__)
#define TARGET TM_FOR_AVX512
#define ROW_LOOPS tm_row_loops_avx512
#define LANES 16
#define VECTOR_FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#include "row_loops.inc"
#endif
