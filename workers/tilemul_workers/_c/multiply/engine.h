/* What the drivers, the per-family loops and the generated kernels share. Python sees none of it. */
#pragma once
#include <fenv.h>
#include <math.h>

#include "tilemul.h"

#define TM_RUN 256
#define TM_LINE 64
#define TM_MAX_ROWS 8
#define TM_MAX_STRIP_PANELS 8
#define TM_RESCORE_BATCH 8
#define TM_WINDOW_DEPTH 32
#define TM_EXCESS_PER_ROW 12 /* in a whole run, on average. With many more, widening is faster. */

/* A prepared row holds one run. The spare cache line keeps rows out of each other's cache sets. */
#define TM_NARROW_STRIDE(unit_bytes) (TM_RUN * (unit_bytes) + TM_LINE)

/* Below this, a distance of so many bytes may have lost squares to underflow. */
#define TM_LEAST_ROOT(bytes) ((bytes) == 4 ? 0x1p-50 : 0x1p-450)
enum { TM_HAS_ZERO = 1, TM_HAS_EXTREME = 2 };

/* A checked sum that overflowed stays at this value. */
typedef __int128 tm_int128;
#define TM_POISON ((tm_int128)((unsigned __int128)1 << 127))

/* A register tile over one run: sums = prior + narrow * wide. See docs/architecture.md for the picture. */
typedef struct {
    const char *narrow, *wide;
    int64_t steps, panel_bytes;
    const char *ahead; /* prefetched meanwhile: one stream a panel, or two in turn for a single panel */
    int64_t ahead_step, stream_bytes;
    const char *prior;
    char *sums;
    int64_t prior_stride, sums_stride;
    const char *zero;
    int64_t spacing; /* from one panel's prior, sums and zero points to the next's */
} tm_tile;

typedef void tm_tile_function(const tm_tile *tile);

/* Register tiles by their height less one: for a single panel, and for a strip of several. */
typedef struct {
    int32_t rows, panel_lines, step_depth;
    tm_tile_function *panel[TM_MAX_ROWS], *strip[TM_MAX_ROWS];
    int32_t strip_panels[TM_MAX_ROWS];
} tm_tiles;

/* A whole block over one run, for a CPU's matrix instructions. Its panels have 16 lines, and steps of 32-bit words.
   The prepared rows may be changed. They and the sums have room up to a multiple of TM_MATRIX_ROWS. */
typedef struct {
    char *rows;
    const char *panels;
    int64_t row_count, panel_count, panel_bytes, steps;
    char *sums;
    int64_t sums_stride;
    int32_t has_prior; /* if so, it adds to the sums */
    char *spare;       /* as large as a panel's run */
} tm_matrix_run;

#define TM_MATRIX_ROWS 16
#define TM_LEAST_MATRIX_ROWS 7 /* fewer are bound by memory, even in register tiles */

/* Continues each row's chain from its cursor, over the entries whose index is below `limit`.
   Against a panel of one line, it sums whole rows instead. */
typedef struct {
    const void *values;
    const int32_t *indices;
    int64_t *cursors;
    const int64_t *stops;
    int64_t rows, limit;
    int64_t prefetch_stop; /* entries before this one prefetch for a later one */
    int64_t run_entries;   /* how many of a later row's own entries to prefetch */
    const char *panel;
    int32_t first;
    char *sums;
    int64_t sums_stride;
} tm_sparse_rows;

#define TM_SPARSE_ROWS_AHEAD 4
#define TM_SPARSE_LONG_ROW 24
#define TM_SPARSE_AHEAD 32 /* the furthest that a kernel looks ahead, in entries */
typedef void tm_sparse_function(const tm_sparse_rows *rows);

/* Part of one row of the result. */
typedef struct {
    int64_t row, column, count;
    const int32_t *line_sums;
} tm_span;

/* A query and a line that the scan may have to score exactly. */
typedef struct {
    int64_t row;
    const char *line;
} tm_pair;

/* What the scan knows of some lines' int8 copies. */
typedef struct {
    const int32_t *sums;
    const float *scales, *errors, *lengths;
    const float *extras;  /* a further term of each bound, or NULL */
    const float *squares; /* for distances */
} tm_copies;

/* What a query multiplies each of those by. Its sums lose `zero` times the line's sum, or else `rest`. */
typedef struct {
    int32_t zero, rest;
    float scale, per_error, per_length, per_extra;
    float square, per_square;
} tm_weights;

/* A bound on one float sum or distance, or its estimate, from the 8-bit sum. It is inlined so that loops over it vectorize. */
static inline __attribute__((always_inline)) float tm_bound_at(const tm_weights *query, const tm_copies *lines, int32_t sum, int64_t at) {
    sum -= query->zero ? query->zero * lines->sums[at] : query->rest;
    float slack = query->per_error * lines->errors[at] + query->per_length * lines->lengths[at];
    float bound = (float)sum * lines->scales[at] * query->scale + (lines->extras ? slack + query->per_extra * lines->extras[at] : slack);
    if (!lines->squares) return bound;
    /* |q - x|^2 = |q|^2 + |x|^2 - 2 q.x, about the centre. */
    float square = (query->square + lines->squares[at]) * query->per_square - 2 * bound;
    return __builtin_sqrtf(square < 0 ? 0 : square);
}

/* What was taken out of one byte of a copied row. See excess.inc. */
typedef struct {
    int32_t row;
    uint16_t at, value;
} tm_excess;

typedef struct tm_screen tm_screen;
typedef struct tm_screen_row tm_screen_row;

/* The plain C loops that are compiled once for each family, so that they use its vectors. */
typedef struct {
    /* May overwrite `sums`; `spare` holds 8 bytes a column. Gives TM_DONE or TM_OVERFLOW. */
    int32_t (*finish)(const tm_epilogue *, int32_t sums_type, const tm_span *, void *sums, void *spare, void *to);
    /* Lists the positions whose value is at least as good as the one with the bits `cutoff`, and gives their number. */
    int64_t (*filter)(int32_t type, int32_t largest, const void *values, int64_t count, uint64_t cutoff, int32_t *hits);
    /* From 8-bit sums to bounds on the float ones, of this type. */
    void (*bound)(int32_t type, const tm_weights *, const tm_copies *, int64_t count, const int32_t *sums, void *to);
    void (*prepare_screen)(const tm_job *, const tm_copies *, int64_t column, int64_t count, tm_screen *);
    /* Lists the hits of one row, or of TM_SCREENED_ROWS. */
    void (*screen)(tm_screen *, const tm_screen_row *const *, const float *least, int rows, const char *sums, int64_t sums_stride, int64_t count);
    void (*rescore)(const tm_job *, const tm_pair *pairs, void *to);
    int32_t (*take_roots)(int32_t type, void *sums, int64_t count); /* gives the doubts for `tm_mend_distances` */
    void (*sum_across)(const tm_job *, const char *row, const char *lines, int64_t count, void *sums, void *spare);
    int32_t (*dot)(const int16_t *words, const int8_t *bytes, int64_t count);
    void (*add_scaled)(float *to, const float *values, float scale, int64_t count);
    void (*add)(int32_t float_type, void *to, const void *values, int64_t count);
    int64_t (*count_excess)(const uint8_t *row, int64_t count);
    /* Gives how many it listed, or -1 for too many, and then the rows are spoilt. */
    int64_t (*take_excess)(char *rows, int64_t row_count, int64_t count, tm_excess *excess);
    void (*add_excess)(const tm_excess *excess, int64_t count, const char *panel, char *sums, int64_t sums_stride);
} tm_loops;

typedef struct tm_matcher tm_matcher;
typedef struct tm_group_tiles tm_group_tiles;

struct tm_kernel {
    const char *name;
    const tm_loops *loops;
    int32_t sums_type;
    int32_t unit_bytes;
    int64_t run_depth, slab_depth;
    int32_t wide_type, element_bytes, panel_lines, step_depth; /* of the packed wide side */

    /* Copies part of a narrow row into the form that the tiles broadcast, padded with zeros. */
    void (*prepare)(void *to, const void *from, int32_t type, int64_t count);
    const tm_tiles *tiles;
    /* Where the packed type is narrower than the tiles' own: a few rows widen it in registers (`direct`),
       and more rows share one panel widened into the first-level cache. */
    const tm_tiles *direct;
    void (*widen)(char *to, const char *panel, int64_t steps, const char *zero);
    const tm_kernel *unwidened; /* a faster one for runs of bytes with little excess */
    void (*matrix)(const tm_matrix_run *); /* takes the place of the tiles, if there are enough rows */
    const tm_group_tiles *groups; /* for a quantized wide side; see groups.h */

    tm_sparse_function *sparse[5]; /* for panels of 1, 8, 16, 32 and 64 lines */
    void (*band)(int64_t lanes, const void *band, const void *vectors, void *sums); /* see bands.h */
    int32_t (*match)(tm_matcher *, const tm_lists *); /* one sparse row against one shard of posting lists */
};

/* One thread's view of a running job. */
typedef struct {
    const tm_job *job;
    char *narrow, *widened, *zeros, *sums, *spare, *staged, *transposed;
    int64_t sums_stride;
    int32_t *hits;
    tm_excess *excess;
    int64_t *cursors;
    char *panels;         /* for lines that are packed as they are read */
    char *chunk;          /* the rows, as the tiles for quantized weights read them */
    int32_t *line_sums;   /* of those lines, for zero points */
    const char *upcoming; /* as many bytes as those panels have, to prefetch in their place */
} tm_thread;

extern const tm_kernel *const tm_kernels[];

/* Another library may have set a thread to flush subnormals, or to round another way. */
#if defined(__x86_64__)
typedef unsigned tm_float_mode; /* saving the whole environment, with the x87's, takes as long as a tiny product */
#else
typedef fenv_t tm_float_mode;
#endif
tm_float_mode tm_enter_default_mode(void);
void tm_restore_mode(tm_float_mode mode);

/* Takes the pool's turn, until `tm_pool_leave`. Unless it `waits`, it gives 0 if another job has the turn. */
int tm_pool_enter(tm_pool *pool, int waits);
void tm_pool_leave(tm_pool *pool);
void tm_pool_run(tm_pool *pool, int32_t threads, void (*work)(void *context, int32_t thread), void *context);
int32_t tm_pool_threads(const tm_pool *pool);
char *tm_pool_scratch(tm_pool *pool, size_t bytes);

/* Takes a thread's buffers, for blocks up to this size, from its scratch. */
tm_thread tm_lay_out(const tm_job *job, int64_t rows, int64_t columns, uintptr_t *next);
tm_block tm_block_at(const tm_job *job, int64_t number);
void tm_clear_zeros(const tm_thread *thread);
int tm_is_ruled_out(const tm_job *job, const tm_block *block);

/* Sets a block's sums to the epilogue's prior ones, or to 0. */
void tm_start_sums(const tm_thread *thread, const tm_block *block);
void tm_dense_sums(const tm_thread *thread, const tm_block *block);
/* The sums of one run alone, of an unpacked float side. It prefetches for the run that begins at `next`. */
void tm_sum_one_run(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t next);
int32_t tm_share_depth(tm_pool *pool, const tm_job *job);
void tm_lay_out_groups(tm_thread *thread, int64_t rows, uintptr_t *next);
void tm_group_sums(const tm_thread *thread, const tm_block *block);
/* Writes a run of the block's quantized lines into the thread's panels, as float32. */
void tm_dequantize(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t count);
void tm_row_major_sums(const tm_thread *thread, const tm_block *block);
void tm_sparse_sums(const tm_thread *thread, const tm_block *block);
void tm_mend_distances(const tm_job *job, const tm_block *row, void *roots, int32_t doubts);
int32_t tm_multiply_band(tm_thread *thread, const tm_block *block);
int32_t tm_match_rows(tm_pool *pool, const tm_job *job);
int32_t tm_deliver(const tm_thread *thread, const tm_block *block);
int32_t tm_run_scan(tm_pool *pool, const tm_job *job);

int tm_is_allowed(const tm_mask *mask, int64_t line, int64_t index);
/* Keeps those of some rising positions, counted from `first`, that are allowed. Gives their number. */
int64_t tm_keep_allowed(const tm_mask *mask, int64_t line, int64_t first, int32_t *hits, int64_t count);

void tm_start_best(const tm_job *job);
tm_candidate tm_candidate_at(const tm_job *job, const char *values, int64_t position, int64_t index);
int64_t tm_reaching_cutoff(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits);
int tm_may_take(const tm_job *job, int64_t line, tm_candidate candidate);
void tm_offer(const tm_job *job, int64_t line, tm_candidate candidate);
/* Offers a run of one line's values, whose indices begin at `first`. `hits` has room for as many positions. */
void tm_offer_line(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits);
int32_t tm_write_best(tm_pool *pool, const tm_job *job);

static inline int64_t tm_type_bytes(int32_t type) {
    static const int8_t bytes[] = {2, 2, 4, 8, 1, 1, 2, 2, 4, 4, 8, 8, 16};
    return bytes[type];
}

static inline int64_t tm_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* The next buffer of a thread's scratch. */
static inline void *tm_take(uintptr_t *next, int64_t bytes) {
    void *start = (void *)*next;
    *next += tm_round_up(bytes, TM_LINE);
    return start;
}

static inline int tm_is_too_full(const tm_job *job) {
    return job->found_count && __atomic_load_n(job->found_count, __ATOMIC_RELAXED) > 4 * job->found_room;
}

static inline int tm_is_float(int32_t type) { return type <= TM_FLOAT64; }

/* Copies a matrix of any strides into contiguous rows, `to_stride` apart. */
static inline void tm_copy_rows(const tm_job *job, char *to, int64_t to_stride, const char *from, int64_t rows,
                                int64_t row_stride, int64_t columns, int64_t column_stride, int64_t element_bytes) {
    tm_pack(&(tm_layout){
        .matrix = (char *)from, .rows = rows, .columns = columns, .row_stride = row_stride, .column_stride = column_stride,
        .tiles = to, .grid_rows = rows, .grid_columns = 1, .grid_row_stride = to_stride,
        .tile_rows = 1, .tile_columns = columns, .element_bytes = element_bytes, .features = job->features,
    });
}

/* Packs lines of any strides into the kernel's panels, `panel_bytes` apart, and pads them with zeros. */
static inline void tm_pack_panels(const tm_job *job, char *panels, int64_t panel_bytes, const char *lines, int64_t count,
                                  int64_t line_stride, int64_t depth, int64_t depth_stride) {
    const tm_kernel *kernel = job->kernel;
    tm_pack(&(tm_layout){
        .matrix = (char *)lines, .rows = count, .columns = depth, .row_stride = line_stride, .column_stride = depth_stride,
        .tiles = panels, .grid_rows = tm_ceil_div(count, kernel->panel_lines), .grid_columns = tm_ceil_div(depth, kernel->step_depth),
        .grid_row_stride = panel_bytes, .grid_column_stride = kernel->panel_lines * kernel->step_depth * kernel->element_bytes,
        .tile_rows = kernel->panel_lines, .tile_columns = kernel->step_depth, .element_bytes = kernel->element_bytes,
        .features = job->features,
    });
}

static inline int tm_changes_nothing(const tm_epilogue *epilogue, int32_t sums_type) {
    return !epilogue->integer_sums && epilogue->out_type == sums_type && !epilogue->scale.values && !epilogue->bias.values &&
           !epilogue->clamps && !epilogue->row_norm.values;
}

static inline tm_int128 tm_checked_add(tm_int128 sum, tm_int128 term) {
    tm_int128 total;
    return __builtin_add_overflow(sum, term, &total) || sum == TM_POISON ? TM_POISON : total;
}

/* Keeps a vector in a register at this point. A build that emulates instruction sets defines it as nothing. */
#ifndef TM_PIN
#define TM_PIN(vector) __asm__("" : "+v"(vector))
#endif

/* AVX2's byte multiply, widened and added in place. A full tile leaves no register for the ones. */
#define TM_ADD_BYTE_PAIRS(sum, a, b)                                                                     \
    do {                                                                                                 \
        __typeof__(sum) pairs;                                                                           \
        __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"(a), "x"(b));                        \
        __asm__ volatile("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+x"(sum), "+x"(pairs) : "m"(tm_ones)); \
    } while (0)
static const int16_t tm_ones[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
