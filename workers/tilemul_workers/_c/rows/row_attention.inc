/* Attention, for a strip of queries that share their keys. Each query has a lane, so its sums run along the keys, in order.
 * A masked key adds exactly nothing. So no bit depends on padding, on the other queries, or on which keys came from a cache. */

#define PREFETCHED_KEYS 64

typedef struct {
    int32_t first[STRIP], stop[STRIP]; /* no key outside these is allowed */
    const char *mask[STRIP];           /* NULL if those bounds say all */
    float *out[STRIP];
    int count;
} query_strip;

/* A head's features are a few cache lines in each position's row, which the hardware does not foresee. */
TM_INLINE void prefetch_floats(const char *values, int64_t count) {
    for (int64_t at = 0; at < count * (int64_t)sizeof(float); at += TM_LINE) __builtin_prefetch(values + at);
}

TM_INLINE int is_allowed(const tm_attention *call, const char *mask, int64_t key) {
    int64_t offset = key * call->mask.strides[3];
    return call->mask_is_bool ? mask[offset] != 0 : float_at(mask, offset) != -INFINITY;
}

/* Finds the keys that a lane's query may see. */
TARGET static void bound_keys(const tm_attention *call, query_strip *strip, int lane, const char *mask, int64_t query) {
    int64_t first = 0, stop = call->is_causal ? tm_min(call->keys, query + 1) : call->keys;
    if (mask) {
        while (first < stop && !is_allowed(call, mask, stop - 1)) stop--;
        while (first < stop && !is_allowed(call, mask, first)) first++;
        if (call->mask_is_bool && call->mask.strides[3] == 1 && !memchr(mask + first, 0, stop - first)) mask = NULL;
    }
    strip->first[lane] = first, strip->stop[lane] = stop, strip->mask[lane] = mask;
}

/* Turns the scores of the keys from `first` into weights that are yet to be divided by `totals`. */
TARGET TM_INLINE void weigh(const query_strip *strip, float *restrict scores, int32_t first, int32_t stop, float *restrict totals, int lanes) {
    float largest[STRIP], sums[STRIP] = {0};
    for (int lane = 0; lane < lanes; lane++) largest[lane] = -__FLT_MAX__;
    float *restrict line = scores;
    for (int32_t key = first; key < stop; key++, line += lanes)
#pragma GCC unroll 2
        for (int lane = 0; lane < lanes; lane++) {
            float score = line[lane];
            line[lane] = score = ((key >= strip->first[lane]) & (key < strip->stop[lane])) ? score : -INFINITY;
            largest[lane] = score > largest[lane] ? score : largest[lane];
        }
    line = scores;
    for (int32_t key = first; key < stop; key++, line += lanes)
#pragma GCC unroll 2
        for (int lane = 0; lane < lanes; lane++) sums[lane] += line[lane] = exp_of(line[lane] - largest[lane]);
    memcpy(totals, sums, sizeof sums);
}

/* `queries` has the strip's scaled queries as its columns. */
TARGET static void attend_strip(const tm_attention *call, const query_strip *strip, int64_t item, int64_t key_head, float *queries, int lanes) {
    int64_t first = call->keys, stop = 0, width = call->value_depth;
    for (int lane = 0; lane < strip->count; lane++)
        if (strip->first[lane] < strip->stop[lane]) first = tm_min(first, strip->first[lane]), stop = tm_max(stop, strip->stop[lane]);
    first = tm_min(first, stop);
    float *scores = queries + call->depth * STRIP, *mixed = scores + call->keys * STRIP, totals[STRIP];
    multiply_chains(&(chains){item_of(&call->key, item, key_head, first), call->key.strides[2], call->key.strides[3], (const char *)queries,
                              lanes * sizeof(float), scores, stop - first, call->depth, lanes});
    for (int lane = 0; lane < strip->count; lane++)
        for (int64_t key = strip->first[lane]; strip->mask[lane] && key < strip->stop[lane]; key++) {
            float *score = &scores[(key - first) * lanes + lane];
            if (!is_allowed(call, strip->mask[lane], key)) *score = -INFINITY;
            else if (!call->mask_is_bool) *score += float_at(strip->mask[lane], key * call->mask.strides[3]);
        }
    if (lanes == STRIP) weigh(strip, scores, first, stop, totals, STRIP);
    else weigh(strip, scores, first, stop, totals, LANES);
    chains mixing = {(const char *)scores, sizeof(float), lanes * sizeof(float), item_of(&call->value, item, key_head, first),
                     call->value.strides[2], mixed, strip->count, stop - first, width};
    multiply_chains(&mixing);
    for (int lane = 0; lane < strip->count; lane++) {
        float inverse = totals[lane] == 0.0f ? 0.0f : 1.0f / totals[lane], *restrict out = strip->out[lane];
        int has_nan = 0;
        for (int64_t at = 0; at < width; at++) out[at] = mixed[lane * width + at] * inverse, has_nan |= out[at] != out[at];
        if (has_nan) /* it may come from a masked key's value */
            for (int64_t at = 0; at < width; at++) out[at] = chain(&mixing, lane, at, 1) * inverse;
    }
}

TARGET static void attend(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_attention *call = arguments;
    int64_t group = call->heads / call->key_heads, sharing = call->queries * group, strips = tm_ceil_div(sharing, STRIP);
    for (int64_t part = first; part < stop; part++) {
        int64_t start = part % strips * STRIP, key_head = part / strips % call->key_heads, item = part / strips / call->key_heads;
        query_strip strip = {.count = tm_min(STRIP, sharing - start)};
        int lanes = tm_round_up(strip.count, LANES);
        if (strip.count < lanes) memset(scratch, 0, call->depth * lanes * sizeof(float));
        const char *features[STRIP];
        for (int lane = 0; lane < strip.count; lane++) {
            int64_t query = (start + lane) / group, head = key_head * group + (start + lane) % group;
            prefetch_floats(features[lane] = item_of(&call->query, item, head, query), call->depth);
            bound_keys(call, &strip, lane, call->mask.values ? item_of(&call->mask, item, head, query) : NULL, query);
            strip.out[lane] = (float *)item_of(&call->out, item, head, query);
        }
        for (int64_t key = 0; !start && key < tm_min(call->keys, PREFETCHED_KEYS); key++) {
            prefetch_floats(item_of(&call->key, item, key_head, key), call->depth);
            prefetch_floats(item_of(&call->value, item, key_head, key), call->value_depth);
        }
        int64_t depth = call->depth, stride = call->query.strides[3];
        float scale = call->scale;
        for (int lane = 0; lane < strip.count; lane++)
            for (int64_t at = 0; at < depth; at++) scratch[at * lanes + lane] = float_at(features[lane], at * stride) * scale;
        attend_strip(call, &strip, item, key_head, scratch, lanes);
    }
}
