/* One tile: out[i][j] = epilogue(sum of narrow[i][:] * wide[j][:]). Python has checked all of it. */

enum {
    TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64,
    TM_INT8, TM_UINT8, TM_INT16, TM_UINT16, TM_INT32, TM_UINT32, TM_INT64, TM_UINT64, TM_INT128
};

enum { TM_DONE, TM_OVERFLOW, TM_NO_MEMORY };

typedef struct tm_kernel tm_kernel;
typedef struct tm_pool tm_pool;

/* One value for all, for each row, or for each column. `values` is NULL where the step is absent. */
typedef struct {
    const void *values;
    int32_t by_row, by_column;
    int64_t item_stride; /* in a stack, the bytes from one item's values to the next's */
} tm_channel;

typedef struct {
    int32_t out_type;
    int32_t integer_sums, fits_int32;
    const char *prior; /* float sums of earlier runs of this group of depth, to go on from; or NULL */
    int64_t prior_row_stride, prior_column_stride;
    tm_channel row_norm, column_norm; /* inverse norms, for a cosine */
    tm_channel row_self, column_self; /* and each line's cosine with itself */
    int32_t takes_root;               /* the sums are of squared differences */
    tm_channel bias, scale, multiplier, exponent;
    int64_t out_zero_point;
    int32_t clamps;
    double low, high;          /* for a float result */
    int64_t int_low, int_high; /* for an integer result */
    int32_t unbounded;         /* there is no upper clamp: a uint64 result may pass int_high */

    /* 8-bit sums lose row_zero[i] * (sum of line j) + column_zero[j] * row_rest[i], all int32. Beside float
       sums, column_zero has their type, is padded to whole strips, and is subtracted while widening. */
    const int32_t *row_zero, *row_rest;
    const void *column_zero;
} tm_epilogue;

/* `_engine/forms.py` describes the parts, and each form has only some. */
typedef struct {
    const char *panels;
    const int32_t *sums;
    const float *bounds;
    const char *rows, *copies, *prefix_panels;
    const int32_t *prefix_sums;
    const float *prefix_bounds;
    const char *scales;
    const int16_t *zero_points;
    const float *offsets;
    int64_t lines, padded_lines;
} tm_shard;

/* How a wide side is quantized. For one that is not, `bits` is 0. */
typedef struct {
    int32_t bits, shift; /* an index of depth, shifted by so much, is the number of its group */
    int32_t zero;        /* the code of a value of 0 */
    int32_t has_half_scales;
} tm_grouping;

/* A wide side that is read where it lies. Strides are in bytes. See dense.c. */
typedef struct {
    const char *values;
    int64_t line_stride, depth_stride, item_stride;
} tm_unpacked;

/* One shard of posting lists. `_engine/postings.py` describes the parts, and each form has only some. */
typedef struct {
    int64_t first_column, line_count, posting_count, key_count;
    int32_t shift;
    const int64_t *starts;
    const int32_t *terms, *lines;
    const void *values;
    const float *peaks;            /* for each key: the largest absolute value in its list */
    const float *rounded, *rests;  /* for each posting: its value, and the norm of its line's later terms */
    const uint32_t *signatures[2]; /* and a bit for each of those terms, in two halves */
    const int64_t *indptr;
    const void *entries; /* the lines, as pairs of a key and a value */
} tm_lists;

enum { TM_POSTING_BATCH = 32 };

/* Whole rows of a sparse result. Each is sorted, and they lie in the order in which they were finished. */
typedef struct {
    int64_t *starts, *counts;
    int32_t *indices;
    char *values;
} tm_rows;

typedef struct {
    int64_t row, rows, column, columns;
    int64_t shard, line; /* where its first column lies */
} tm_block;

typedef struct {
    int64_t key, index;
    uint64_t bits;
} tm_candidate;

/* A candidate as it is kept. See ranking.h. */
typedef struct {
    uint64_t words[2];
} tm_rank;

/* One line's best candidates so far. The cutoff starts as a blank, which loses to all that pass the threshold. */
typedef struct {
    tm_candidate cutoff;
    tm_rank *ranks;
    int64_t count;
    int32_t lock;
} tm_best;

typedef struct {
    int32_t line, index;
    uint64_t bits;
} tm_entry;

/* What may be returned, for each line of the result. Any member may be NULL, and so may a line's `allow`. */
typedef struct {
    int32_t is_set;
    const uint8_t *const *allow;
    const int64_t *start, *skip; /* a line's first index that is not ruled out, and one more that is */
    const int64_t *exclude_indptr;
    const int32_t *exclude; /* rising within each line */
} tm_mask;

/* The ways in which a scan may rule a score out, cheapest first. */
enum { TM_BY_PREFIX, TM_BY_BYTES, TM_IN_FULL, TM_PASSES };

/* What lets a float job skip most of its scores. See scan.c. */
typedef struct {
    const tm_kernel *kernel;    /* for 8-bit sums */
    int32_t windowed, row_zero; /* how it wants the queries */
    const double *centre;       /* that the copies are taken about, or NULL */
    const tm_kernel *axes_kernel;
    const char *axes; /* float16 panels, if any shard has prefixes */
    int64_t prefix_depth;
    int64_t columns, chunk_columns; /* of the whole job, and the most that a thread sums at once */
    int64_t scores[TM_PASSES];      /* set to how many went each way */
} tm_scan;

typedef struct {
    const tm_kernel *kernel;
    uint32_t features;
    int32_t differences; /* the kernel sums their squares. A part of a split depth takes no root of those */
    int64_t rows, columns, depth;
    int64_t items;         /* a stack of so many products of that size, whose results lie one under another */
    int64_t most_threads;
    int32_t may_run_alone; /* it is short, so it takes the calling thread rather than wait for a busy pool */

    const char *narrow; /* for a sparse side, its values */
    int64_t narrow_stride, narrow_item_stride;
    int64_t depth_stride; /* 0 where it is contiguous, as it must be unless it needs no converting or padding */
    int32_t narrow_type;
    const int32_t *indices;
    const int64_t *indptr;
    int64_t entries;          /* how many indices may be read */
    int64_t sparse_run_depth; /* how much of the dense side to keep in cache at a time; 0: prefetch instead */

    const tm_shard *shards;
    tm_grouping grouping;
    tm_unpacked unpacked; /* in place of shards */
    int64_t panel_lines;
    int64_t row_major_lines; /* if not 0, the kernel reads the shards' `rows`, packing so many at a time */
    const tm_block *blocks;
    int64_t block_count;
    int32_t shares_depth;          /* there is one block, and threads take its runs. See depth.c */
    int32_t is_triangular;         /* only the scores with column + diagonal >= row are needed */
    int64_t diagonal;
    int64_t cut_rows, cut_columns; /* the size that the blocks were cut for. They stretch to the job's own */

    tm_epilogue epilogue;
    int32_t transposed; /* each line of the result runs along rows */
    char *out;
    int64_t out_stride;

    tm_best *best;         /* for each line of the result; NULL for a dense result */
    tm_rank *ranks;        /* `room` for each line, which is more than k */
    int64_t *best_indices; /* k for each line, best first, with their values in `out`. Blanks have INT64_MAX */
    int64_t k, room, result_lines;
    int32_t largest;
    const char *threshold; /* one value of the result's type, or NULL */
    tm_mask mask;

    /* With `found`, cutoffs stay blank, and whatever beats those is listed here in any order. The job ends
       early once the count has passed four times the room. Up to there, the count tells the result's size. */
    tm_entry *found;
    int64_t *found_count, found_room;

    tm_scan *scan; /* or NULL */

    /* Sparse times sparse: `lists` take the place of shards and blocks. Without `best`, what passes the threshold is
       written to `sparse_rows`, and counted as for `found`. */
    const tm_lists *lists;
    int64_t list_count, *scored;
    tm_rows sparse_rows;
} tm_job;

const tm_kernel *tm_find_kernel(const char *name);
tm_pool *tm_pool_new(int32_t threads);
void tm_pool_free(tm_pool *pool);
/* Later jobs take at most `team` threads: OpenMP's, if `parallel` is the address of its GOMP_parallel, and not 0. */
void tm_pool_borrow(tm_pool *pool, uintptr_t parallel, int32_t team);

/* Any thread may call it. Jobs take turns at the pool. */
int32_t tm_multiply(tm_pool *pool, const tm_job *job);

/* Contiguous lines, or with `line_of` sparse entries. The first three arrays are all TM_FLOAT32 or all TM_FLOAT64. */
typedef struct {
    const void *values;
    void *inverses, *selves;
    int64_t count, depth, entries;
    int32_t in_runs;
    double least_inverse, most_inverse;
    int32_t type;
    uint32_t features;
    const int32_t *line_of;
    double *squares; /* for sparse lines: a zero for each */
} tm_measuring;

/* Finds each line's inverse norm, and its cosine with itself. Gives whether any inverse lies outside the two limits. */
int32_t tm_measure(const tm_measuring *job);

/* Copies a finished job's `sparse_rows`, first to last. */
void tm_order_rows(const tm_job *job, int32_t *indices, char *values);

/* Each entry's rest and signature, with terms ordered by `lengths`. `order` has room for the longest line. */
void tm_describe_postings(int64_t lines, const int64_t *indptr, const int32_t *keys, const double *values,
                          const int64_t *lengths, uint64_t *order, float *rests, uint64_t *signatures);

void tm_quantize(const double *lines, int64_t count, int64_t depth, int8_t *copies, float *bounds,
                 int64_t bounds_stride);

/* The same for the lines' prefixes, with a fourth row of bounds: the norm of what each prefix leaves out. */
void tm_quantize_prefixes(const double *lines, const float *prefixes, int64_t count, int64_t depth, int64_t prefix_depth,
                       int8_t *copies, float *bounds, int64_t bounds_stride);
