/* Selecting and sorting candidates. No two ranks are equal, and the lower is the better. */
#pragma once
#include "engine.h"

/* Puts the k best first, with the worst of them last. The others are lost. */
void tm_select_ranks(tm_rank *ranks, int64_t count, int64_t k);
/* `spare` has room for as many. */
void tm_sort_ranks(tm_rank *ranks, int64_t count, tm_rank *spare);

static inline int64_t tm_index_of(tm_rank rank) { return rank.words[1] >> 1; }

/* For a float result. A blank's is NaN. */
double tm_value_of_key(const tm_job *job, int64_t key);
/* Forgets a line's candidates and its cutoff. No other thread may be using the line, here or below. */
void tm_restart_line(const tm_job *job, int64_t line);
/* Forgets its candidates, which may then be offered again. Its cutoff is the value that k of them reached. */
void tm_keep_only_cutoff(const tm_job *job, int64_t line);
