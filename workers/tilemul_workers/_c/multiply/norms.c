/* The inverse norms of a few queries. `inverse_norms` in `_planning/norms.py` is the specification. */
#include <float.h>
#include <math.h>

#include "engine.h"

void tm_inverse_norms(const float *lines, int64_t count, int64_t depth, float *inverses) {
    for (int64_t line = 0; line < count; line++, lines += depth) {
        double squares = 0;
        for (int64_t step = 0; step < depth; step++) squares += (double)lines[step] * lines[step];
        double inverse = squares == 0 ? 0 : isinf(squares) ? NAN : 1 / sqrt(squares);
        inverses[line] = inverse > FLT_MAX ? FLT_MAX : inverse;
    }
}
