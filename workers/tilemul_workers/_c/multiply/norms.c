/* The inverse norms of contiguous lines. `_operands/norms.py` has the specification. */
#include <float.h>

#include "engine.h"

#define LINES_AT_ONCE 8 /* a line's sum is one chain of additions, so only several lines keep a core busy */

#define ADD_SQUARES(TYPE)                                                                      \
    for (int64_t step = 0; step < depth; step++)                                               \
        for (int lane = 0; lane < LINES_AT_ONCE; lane++) {                                     \
            double value = ((const TYPE *)lines)[tm_min(first + lane, count - 1) * depth + step]; \
            squares[lane] += value * value;                                                    \
        }

void tm_inverse_norms(const void *lines, int32_t type, int64_t count, int64_t depth, void *inverses, int32_t inverse_type) {
    tm_float_mode before = tm_enter_default_mode();
    for (int64_t first = 0; first < count; first += LINES_AT_ONCE) {
        double squares[LINES_AT_ONCE] = {0};
        if (type == TM_FLOAT32) ADD_SQUARES(float)
        else ADD_SQUARES(double)
        for (int64_t line = first; line < tm_min(first + LINES_AT_ONCE, count); line++) {
            double sum = squares[line - first], inverse = sum == 0 ? 0 : isinf(sum) ? NAN : 1 / sqrt(sum);
            if (inverse_type == TM_FLOAT32) ((float *)inverses)[line] = inverse > FLT_MAX ? FLT_MAX : inverse;
            else ((double *)inverses)[line] = inverse;
        }
    }
    tm_restore_mode(before);
}
