/* Which scores may be returned. `Mask.allowed` is the specification. */
#include "postings.h"

static inline int passes_rules(const tm_mask *mask, int64_t line, int64_t index) {
    return !(mask->start && index < mask->start[line]) && !(mask->skip && index == mask->skip[line]);
}

int tm_is_allowed(const tm_mask *mask, int64_t line, int64_t index) {
    if ((mask->allow && mask->allow[line] && !mask->allow[line][index]) || !passes_rules(mask, line, index)) return 0;
    if (!mask->exclude_indptr) return 1;
    int64_t stop = mask->exclude_indptr[line + 1], at = tm_lower_bound(mask->exclude, mask->exclude_indptr[line], stop, index);
    return at == stop || mask->exclude[at] != index;
}

/* Both lists rise, so each search starts where the last one ended. */
static int64_t without_excluded(const tm_mask *mask, int64_t line, int64_t first, int32_t *hits, int64_t count) {
    int64_t next = mask->exclude_indptr[line], stop = mask->exclude_indptr[line + 1], kept = 0;
    for (int64_t at = 0; at < count; at++) {
        int64_t index = first + hits[at];
        if (next < stop && mask->exclude[next] < index && ++next < stop && mask->exclude[next] < index)
            next = tm_lower_bound(mask->exclude, next, stop, index);
        hits[kept] = hits[at], kept += next == stop || mask->exclude[next] != index;
    }
    return kept;
}

int64_t tm_keep_allowed(const tm_mask *mask, int64_t line, int64_t first, int32_t *hits, int64_t count) {
    int64_t kept = 0;
    if (mask->allow && mask->allow[line]) { /* a narrow one rules most hits out, so it goes first */
        const uint8_t *allow = mask->allow[line] + first;
        for (int64_t at = 0; at < count; at++) hits[kept] = hits[at], kept += allow[hits[at]] != 0;
        count = kept, kept = 0;
    }
    if (mask->start || mask->skip) {
        for (int64_t at = 0; at < count; at++) hits[kept] = hits[at], kept += passes_rules(mask, line, first + hits[at]);
        count = kept;
    }
    return mask->exclude_indptr && count ? without_excluded(mask, line, first, hits, count) : count;
}
