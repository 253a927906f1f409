/* The float epilogue and the float half of the top-k scan, included once for each type of sums. */

/* From sums to cosines, in place. Few are near 1 in size, or come from an infinite bound, so those wait for a second pass. */
TARGET static inline void OF_REAL(take_cosines)(const tm_epilogue *epilogue, tm_span span, REAL *restrict sums) {
    int64_t count = span.count;
    REAL own = ((const REAL *)epilogue->row_norm.values)[span.row * epilogue->row_norm.by_row];
    REAL own_self = ((const REAL *)epilogue->row_self.values)[span.row * epilogue->row_self.by_row];
    int32_t any = 0;
    EACH_WITH(REAL, other, epilogue->column_norm, sums[at] *= own * other; any |= !(REAL_NAMED(fabs)(sums[at]) < own_self));
    if (!any) return;
    EACH_WITH(REAL, other, epilogue->column_norm, sums[at] = own * other == 0 ? 0 : sums[at]);
    EACH_WITH(REAL, self, epilogue->column_self, REAL parallel = self > own_self ? self : own_self;
              sums[at] = REAL_NAMED(fabs)(sums[at]) >= parallel ? REAL_NAMED(copysign)(1, sums[at]) : sums[at]);
}

/* The roots of sums of squares, in place. Gives the doubts about them. */
TARGET static int32_t OF_REAL(take_roots)(REAL *restrict sums, int64_t count) {
    int32_t any = 0;
    EACH(REAL root = sums[at] = REAL_NAMED(sqrt)(sums[at]);
         any |= root == 0 ? TM_HAS_ZERO : ((root < (REAL)TM_LEAST_ROOT(sizeof(REAL))) | (root == INFINITY)) ? TM_HAS_EXTREME : 0)
    return any;
}

/* Sums of squared differences are distances by now. */
TARGET static void OF_REAL(finish)(const tm_epilogue *epilogue, tm_span span, REAL *restrict sums, void *restrict to) {
    int64_t count = span.count;
    if (epilogue->row_norm.values) OF_REAL(take_cosines)(epilogue, span, sums);
    if (epilogue->scale.values) EACH_WITH(REAL, scale, epilogue->scale, sums[at] *= scale);
    if (epilogue->bias.values) EACH_WITH(REAL, bias, epilogue->bias, sums[at] += bias);
    if (epilogue->clamps) {
        REAL low = epilogue->low, high = epilogue->high;
        EACH(REAL value = sums[at] < low ? low : sums[at]; sums[at] = value > high ? high : value)
    }
    switch (epilogue->out_type) {
        case TM_FLOAT16: EACH(((uint16_t *)to)[at] = tm_to_float16(TO_FLOAT(sums[at]))) break;
        case TM_BFLOAT16: EACH(((uint16_t *)to)[at] = tm_to_bfloat16(TO_FLOAT(sums[at]))) break;
        case TM_FLOAT32: EACH(((float *)to)[at] = sums[at]) break;
        default: EACH(((double *)to)[at] = sums[at])
    }
}

TARGET static void OF_REAL(bound)(tm_weights query, tm_copies lines, int64_t count, const int32_t *sums, REAL *restrict to) {
    /* Each case has a loop of its own, in which the conditions are known. */
#define IN_CASES(condition, ...) if (condition) { __VA_ARGS__ } else { __VA_ARGS__ }
    IN_CASES(query.zero, IN_CASES(lines.extras, IN_CASES(lines.squares, EACH(to[at] = tm_bound_at(&query, &lines, sums[at], at)))))
}

/* The exact sums of a batch of pairs, in the order that the kernels keep. */
TARGET static void OF_REAL(rescore)(const tm_job *job, const tm_pair *pairs, void *to) {
    REAL widened[TM_RESCORE_BATCH][TM_RUN], totals[TM_RESCORE_BATCH] = {0};
    int is_narrower = job->kernel->element_bytes < (int)sizeof(REAL);
    for (int64_t start = 0; start < job->depth; start += TM_RUN) {
        int64_t count = tm_min(TM_RUN, job->depth - start);
        const REAL *queries[TM_RESCORE_BATCH], *lines[TM_RESCORE_BATCH];
        REAL chains[TM_RESCORE_BATCH] = {0};
        for (int pair = 0; pair < TM_RESCORE_BATCH; pair++) {
            const char *line = pairs[pair].line + start * job->kernel->element_bytes;
            if (is_narrower) OF_REAL(prepare)(widened[pair], line, job->kernel->wide_type, count);
            lines[pair] = is_narrower ? widened[pair] : (const REAL *)line;
            queries[pair] = (const REAL *)(job->narrow + pairs[pair].row * job->narrow_stride) + start;
        }
#define EACH_PAIR(...) \
    for (int64_t at = done; at < count; at++) _Pragma("GCC unroll 8") for (int pair = 0; pair < TM_RESCORE_BATCH; pair++) { __VA_ARGS__; }
        if (job->epilogue.takes_root) {
            int64_t done = OF_REAL(begin_chains)(queries, lines, count, 1, chains);
            EACH_PAIR(REAL gap = queries[pair][at] - lines[pair][at]; chains[pair] = REAL_FMA(gap, gap, chains[pair]))
        } else {
            int64_t done = OF_REAL(begin_chains)(queries, lines, count, 0, chains);
            EACH_PAIR(chains[pair] = REAL_FMA(queries[pair][at], lines[pair][at], chains[pair]))
        }
        for (int pair = 0; pair < TM_RESCORE_BATCH; pair++) totals[pair] += chains[pair];
    }
    memcpy(to, totals, sizeof totals);
}

/* One row's sums against lines that lie side by side, in the order that the kernels keep. Packing such lines would
   take longer than summing them. */
TARGET static void OF_REAL(sum_across)(const tm_job *job, const char *row, const char *lines, int64_t count,
                                       REAL *restrict sums, REAL *restrict chains) {
    int64_t stride = job->unpacked.depth_stride, row_stride = job->depth_stride ? job->depth_stride : (int64_t)sizeof(REAL);
#define ADD_STEP(step, sum) REAL_FMA(*(const REAL *)(row + (step) * row_stride), ((const REAL *)(lines + (step) * stride))[at], sum)
    EACH(sums[at] = 0)
    for (int64_t step = 0, stop; (stop = tm_min(step + TM_RUN, job->depth)) > step;) {
        EACH(chains[at] = 0)
        for (; step + 4 <= stop; step += 4)
            EACH(chains[at] = ADD_STEP(step + 3, ADD_STEP(step + 2, ADD_STEP(step + 1, ADD_STEP(step, chains[at])))))
        for (; step < stop; step++) EACH(chains[at] = ADD_STEP(step, chains[at]))
        EACH(sums[at] += chains[at])
    }
}

#undef ADD_STEP
#undef REAL
#undef OF_REAL
#undef REAL_FMA
#undef REAL_NAMED
#undef IN_CASES
#undef EACH_PAIR
#undef TO_FLOAT
