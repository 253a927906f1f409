/* What the row functions' entry points share with each family's loops. */
#pragma once
#include "engine.h"

#define TM_INLINE static inline __attribute__((always_inline))

/* Threads take a function's work in parts. These are their sizes. */
#define TM_MAP_PART 1024   /* values */
#define TM_SUM_PART 256    /* sums side by side */
#define TM_CHAIN_ROWS 192  /* rows of a product, by one strip of columns */

/* The arguments of a function of contiguous rows. */
typedef struct {
    const float *in, *other, *bias; /* `other` has the exponents, or the weight */
    float *out;
    int64_t length, width; /* only a sum has a length */
    double number;         /* the epsilon, or the divisor */
    int32_t variant;       /* the function of a map; or whether it centres, or takes the log */
} tm_row_call;

/* Does the parts from `first` to before `stop`. */
typedef void tm_row_loop(const void *call, int64_t first, int64_t stop, float *scratch);

typedef struct {
    int64_t strip; /* two vectors' lanes: the columns in a part of a product, and the queries in one of attention */
    tm_row_loop *map, *power, *normalize, *softmax, *sum, *chain_product, *attend;
} tm_row_loops;

extern const tm_row_loops tm_row_loops_avx512, tm_row_loops_avx2, tm_row_loops_neon, tm_row_loops_portable;
