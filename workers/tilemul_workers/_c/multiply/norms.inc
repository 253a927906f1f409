/* Included once for each type of sums. `squares` is a line's sum in float64, and `own` the one that a kernel would give. */

/* Gives whether the line's norm is unusual. */
INLINED int32_t OF_REAL(list)(const tm_measuring *job, int64_t line, double squares, REAL own) {
    REAL inverse = squares == 0 ? 0 : isinf(squares) ? NAN : 1 / sqrt(squares), self = own * (inverse * inverse);
    ((REAL *)job->inverses)[line] = inverse;
    ((REAL *)job->selves)[line] = self > 0 && self < 1 ? self : 1;
    return !(inverse >= job->least_inverse && inverse <= job->most_inverse);
}

INLINED int32_t OF_REAL(measure_lines)(const tm_measuring *job) {
    int64_t depth = job->depth, is_unusual = 0;
    REAL steps[TM_RUN][LANES];
    memset(steps, 0, tm_min(depth, TM_RUN) * sizeof *steps);
    for (int64_t first = 0; first < job->count; first += LANES) {
        int64_t lanes = tm_min(LANES, job->count - first);
        double squares[LANES] = {0};
        REAL chains[LANES] = {0}, groups[LANES] = {0}, totals[LANES] = {0};
        for (int64_t start = 0; start < depth; start += TM_RUN) {
            int64_t count = tm_min(TM_RUN, depth - start);
            for (int64_t lane = 0; lane < lanes; lane++) {
                const REAL *values = (const REAL *)job->values + (first + lane) * depth + start;
                _Pragma("GCC unroll 8") for (int64_t at = 0; at < count; at++) ((volatile REAL *)steps[at])[lane] = values[at];
            }
            for (int64_t at = 0; at < count; at++) {
                _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
                    REAL value = steps[at][lane];
                    squares[lane] += (double)value * value, chains[lane] = REAL_FMA(value, value, chains[lane]);
                }
            }
            int is_last = start + count == depth;
            if (!job->in_runs && !is_last) continue;
            for (int lane = 0; lane < LANES; lane++) groups[lane] += chains[lane], chains[lane] = 0;
            if ((start + count) % GROUP_DEPTH && !is_last) continue;
            for (int lane = 0; lane < LANES; lane++) totals[lane] += groups[lane], groups[lane] = 0;
        }
        for (int64_t lane = 0; lane < lanes; lane++) is_unusual |= OF_REAL(list)(job, first + lane, squares[lane], totals[lane]);
    }
    return is_unusual;
}

INLINED int32_t OF_REAL(measure_entries)(const tm_measuring *job) {
    REAL *chains = memset(job->selves, 0, job->count * sizeof(REAL));
    int32_t is_unusual = 0;
    for (int64_t entry = 0; entry < job->entries; entry++) {
        REAL value = ((const REAL *)job->values)[entry];
        int32_t line = job->line_of[entry];
        job->squares[line] += (double)value * value, chains[line] = REAL_FMA(value, value, chains[line]);
    }
    for (int64_t line = 0; line < job->count; line++) is_unusual |= OF_REAL(list)(job, line, job->squares[line], chains[line]);
    return is_unusual;
}

#undef REAL
#undef OF_REAL
#undef REAL_FMA
