/* Selecting and sorting candidates. No two ranks are equal, and the lower is the better. */
#pragma once
#include "engine.h"

/* Puts the k best first, with the worst of them last. The others are lost. */
void tm_select_ranks(tm_rank *ranks, int64_t count, int64_t k);
/* `spare` has room for as many. */
void tm_sort_ranks(tm_rank *ranks, int64_t count, tm_rank *spare);

/* Raises a line's cutoff to a key that k of its allowed scores are known to reach. */
void tm_assure_cutoff(const tm_job *job, int64_t line, int64_t key);
