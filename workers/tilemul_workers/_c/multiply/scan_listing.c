/* Under a narrow `allow`, a scan reads only the lines that are allowed. A shard with prefixes has their int8 copies row
   by row, and otherwise the originals are scored. This is decided for a few thousand columns at a time, so it also
   passes over the empty stretches of a mask that is dense elsewhere. */
#include "scan.h"

#define MOST_COLUMNS 2048
#define AHEAD_BYTES 4096

/* Costs in the unit of scan.c, measured on a Skylake. Rows with one mask read a line from memory only once. */
enum {
    FETCHING_A_BYTE = 7,
    CHECKING_AN_ELEMENT = 2,
    SCORING_AN_ELEMENT = 20,
    A_PAIR = 400,
    PREFIXES_CANDIDATES = 150 /* for each score of a pass over prefixes */
};

static int has_mask_of_last(const tm_mask *mask, const tm_block *chunk, int64_t row) {
    return row > chunk->row && mask->allow[row] == mask->allow[row - 1];
}

static int64_t count_allowed(const uint8_t *allow, int64_t columns) {
    uint16_t count = 0;
    for (int64_t at = 0; at < columns; at++) count += allow[at] != 0;
    return count;
}

static int pays(const tm_job *job, int pass, const tm_block *chunk, double pass_cost) {
    int has_prefixes = pass == TM_BY_PREFIX;
    double fetching = job->depth * (has_prefixes ? 1 : job->kernel->element_bytes) * FETCHING_A_BYTE;
    double pair = A_PAIR + job->depth * (has_prefixes ? CHECKING_AN_ELEMENT : SCORING_AN_ELEMENT);
    double left = chunk->columns * (pass_cost + chunk->rows * has_prefixes * PREFIXES_CANDIDATES);
    for (int64_t count = 0, row = chunk->row; row < chunk->row + chunk->rows && left >= 0; row++) {
        if (!job->mask.allow[row]) return 0;
        if (!has_mask_of_last(&job->mask, chunk, row))
            count = count_allowed(job->mask.allow[row] + chunk->column, chunk->columns), left -= count * fetching;
        left -= count * pair;
    }
    return left >= 0;
}

/* A bit for each of eight bytes that is not zero. The product moves them all into its top byte. */
static uint64_t bits_of(const uint8_t *bytes) {
    uint64_t word, low = 0x7f7f7f7f7f7f7f7f;
    memcpy(&word, bytes, sizeof word);
    return ((((word & low) + low) | word) & ~low) * 0x0002040810204081 >> 56;
}

/* No branch depends on a single byte, since it would often be mispredicted. */
static int64_t list_allowed(const uint8_t *allow, int64_t columns, int32_t *listed) {
    int64_t count = 0, start = 0;
    for (; start + 64 <= columns; start += 64) {
        uint64_t bits = 0;
        for (int at = 0; at < 64; at += 8) bits |= bits_of(allow + start + at) << at;
        for (; bits; bits &= bits - 1) listed[count++] = start + __builtin_ctzll(bits);
    }
    for (; start < columns; start++) listed[count] = start, count += allow[start] != 0;
    return count;
}

static tm_pending candidate_at(const tm_block *chunk, int64_t row, int64_t at) {
    return (tm_pending){.row = row, .column = chunk->column + at, .shard = chunk->shard, .line = chunk->line + at};
}

/* Each copy is fetched some lines before it is read, and only into the second-level cache, which can await more. */
static void sum_copies(const tm_candidates *own, const tm_block *chunk, int64_t row, const int32_t *listed, int64_t count,
                       int32_t *sums) {
    const tm_job *job = own->job;
    int64_t depth = job->depth, ahead = tm_ceil_div(AHEAD_BYTES, depth);
    int64_t fetched = has_mask_of_last(&job->mask, chunk, row) ? count : 0;
    const int8_t *copies = (const int8_t *)job->shards[chunk->shard].copies + chunk->line * depth;
    for (int64_t index = 0; index < count; index++) {
        for (; fetched < tm_min(index + ahead, count); fetched++)
            for (int64_t byte = 0; byte < depth; byte += TM_LINE) __builtin_prefetch(copies + listed[fetched] * depth + byte, 0, 2);
        sums[listed[index]] = job->kernel->loops->dot(own->queries->words + row * depth, copies + listed[index] * depth, depth);
    }
}

/* Bounds cost far less as whole vectors than one by one. So the other columns get one too, from a hopeless sum. */
static void check_copies(tm_candidates *own, const tm_block *chunk, int64_t row, const int32_t *listed, int64_t count) {
    const tm_job *job = own->job;
    int32_t sums[MOST_COLUMNS], hits[MOST_COLUMNS + 64], hopeless = tm_direction(job) > 0 ? -INT32_MAX : INT32_MAX;
    double plain[MOST_COLUMNS], bounds[MOST_COLUMNS];
    for (int64_t at = 0; at < chunk->columns; at++) sums[at] = hopeless;
    sum_copies(own, chunk, row, listed, count, sums);
    tm_copies lines = tm_copies_of(job, &job->shards[chunk->shard], TM_BY_BYTES, chunk->line);
    job->kernel->loops->bound(job->narrow_type, &own->queries->for_words[row], &lines, chunk->columns, sums, plain);
    job->kernel->loops->finish(&job->epilogue, job->narrow_type, &(tm_span){row, chunk->column, chunk->columns}, plain, NULL, bounds);
    int64_t found = tm_reaching_cutoff(job, row, (char *)bounds, chunk->column, chunk->columns, hits);
    found = tm_keep_allowed(&job->mask, row, chunk->column, hits, found);
    for (const int32_t *hit = hits; hit < hits + found; hit++) {
        tm_pending candidate = candidate_at(chunk, row, *hit);
        if (tm_may_take(job, row, tm_candidate_at(job, (char *)bounds, *hit, candidate.column))) tm_score_exactly(own, &candidate);
    }
}

static void score_originals(tm_candidates *own, const tm_block *chunk, int64_t row, const int32_t *listed, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        tm_pending candidate = candidate_at(chunk, row, listed[index]);
        tm_score_exactly(own, &candidate);
    }
}

int tm_is_listed(const tm_job *job, int pass, tm_block chunk, double pass_cost) {
    chunk.columns = tm_min(chunk.columns, MOST_COLUMNS);
    return job->mask.allow && pays(job, pass, &chunk, pass_cost);
}

int64_t tm_take_allowed(tm_candidates *own, int pass, tm_block chunk, double pass_cost) {
    const tm_mask *mask = &own->job->mask;
    chunk.columns = tm_min(chunk.columns, MOST_COLUMNS);
    if (!tm_is_listed(own->job, pass, chunk, pass_cost)) return 0;
    int has_more_rules = mask->start || mask->skip || mask->exclude_indptr;
    int32_t listed[MOST_COLUMNS];
    for (int64_t count = 0, row = chunk.row; row < chunk.row + chunk.rows; row++) {
        if (has_more_rules || !has_mask_of_last(mask, &chunk, row))
            count = list_allowed(mask->allow[row] + chunk.column, chunk.columns, listed);
        if (has_more_rules) count = tm_keep_allowed(mask, row, chunk.column, listed, count);
        if (count) (pass == TM_BY_PREFIX ? check_copies : score_originals)(own, &chunk, row, listed, count);
    }
    return chunk.columns;
}
