/* The row functions for any CPU. */
#define TARGET TM_FOR_PORTABLE
#define ROW_LOOPS tm_row_loops_portable
#define LANES 2
#define VECTOR_FMA(a, b, c) ((vector){__builtin_fmaf((a)[0], (b)[0], (c)[0]), __builtin_fmaf((a)[1], (b)[1], (c)[1])})
#include "row_loops.inc"
