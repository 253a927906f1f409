/* Turns a survey's best estimates into cutoffs. Those columns are scored exactly, and the k-th best score is a cutoff
   that k columns are known to reach. The scores are not kept: the scan finds them again. */
#include "ranking.h"
#include "scan.h"

/* A column's shard and line. The columns of a job run through its shards without a gap. */
static tm_pending pending_at(const tm_job *job, int64_t row, int64_t column) {
    const tm_block *known = job->blocks;
    int64_t shard = known->shard, line = known->line + column - known->column;
    while (line < 0) line += job->shards[--shard].lines;
    while (line >= job->shards[shard].lines) line -= job->shards[shard++].lines;
    return (tm_pending){0, row, column, shard, line};
}

void tm_seed_cutoffs(tm_candidates *own, int64_t first, int64_t rows) {
    const tm_job *job = own->job;
    for (int64_t row = first; row < first + rows; row++) {
        const tm_best surveyed = job->best[row];
        tm_restart_line(job, row);
        /* A score is appended only after its column was read, so none takes the place of a column that is yet to come. */
        for (int64_t at = 0; at < surveyed.count && surveyed.count >= job->k; at++) {
            tm_pending candidate = pending_at(job, row, tm_index_of(surveyed.ranks[at]));
            tm_score_exactly(own, &candidate);
        }
    }
    tm_finish_batches(own);
    for (int64_t row = first; row < first + rows; row++) tm_keep_only_cutoff(job, row);
}
