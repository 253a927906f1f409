/* What the host tells each kernel. `_cuda/arguments.py` reads this same text, with each pointer as an address.

   Sums have a row for each narrow line and a column for each wide one. Selections count rows and columns of
   the result, which may be the transpose of that. */

enum Type { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64 };

/* One value, or one for each row or column of the tile's sums. Without values, its step is skipped. */
typedef struct {
    POINTER(const void) values;
    int by_row, by_column;
} Channel;

typedef struct {
    Channel row_zero, column_zero, row_norm, column_norm, row_self, column_self, scale, bias, multiplier, exponent;
    double low, high;
    long long integer_low, integer_high, out_zero_point;
    int out_type, integer_sums, takes_root, unbounded;
} Epilogue;

typedef struct {
    POINTER(const unsigned char) allow;
    POINTER(const long long) allow_starts; /* for each row: where its flags begin, or -1 */
    POINTER(const long long) exclude_indptr;
    POINTER(const int) exclude;
    POINTER(const long long) start;
    POINTER(const long long) skip;
} Mask;

/* Row-major values. `pitch` counts elements. */
typedef struct {
    POINTER(const void) values;
    long long pitch;
    int type, lines, depth;
} Lines;

/* For `widen` and `spread`. */
typedef struct {
    Lines source;
    Channel zero; /* by column: int8 lines have it taken from each value */
    POINTER(void) to;
    int padded_depth;
} Conversion;

/* For `multiply`, whose sides are panels, `multiply_bytes`, whose are fragments, and `multiply_few`. */
typedef struct {
    POINTER(const void) narrow;
    POINTER(const void) wide;
    Channel wide_zero; /* as in `Conversion` */
    POINTER(void) sums;
    long long pitch;
    int rows, columns, padded_depth, wide_type, runs_at_once;
} Multiplication;

/* For `quantize`, which gives each line's `Facts`, and `interleave`, which gives its sum. */
typedef struct {
    Lines source;
    POINTER(const double) centre;
    POINTER(unsigned) fragments;
    POINTER(void) by_line;
    int padded_depth, is_narrow;
} Fragmenting;

typedef struct {
    Epilogue epilogue;
    Lines sums; /* its `depth` is the number of columns */
    Lines narrow, wide; /* for distances */
    POINTER(const int) row_sums; /* of the 8-bit lines, for zero points */
    POINTER(const int) column_sums;
    POINTER(void) out;
    POINTER(int) overflowed;
    long long row_stride, column_stride;
    int first_row, first_column, depth;
} Finishing;

/* A score that was kept. An empty place has a negative column. */
typedef struct {
    unsigned long long bits;
    int row, column;
} Entry;

/* Some rows' selection so far, and the scores that are now offered to it. */
typedef struct {
    Mask mask;
    POINTER(Entry) kept;                  /* top-k: `k` for each block, best first. Else one list, of `room` */
    POINTER(unsigned long long) found;    /* how many belong in that list */
    POINTER(void) scores;                 /* `capacity` for each row */
    POINTER(int) candidates;              /* their columns; without these, a run from `first_column` */
    POINTER(int) counts;                  /* of each row's candidates. Past `capacity`, its list overflowed */
    unsigned long long threshold;         /* its bits */
    long long room;
    int first_row, rows, first_column, columns, capacity;
    int k, type, largest, has_threshold, is_fresh;
} Selection;

/* The lines of one shard that lie in the tile. */
typedef struct {
    POINTER(const void) rows;
    POINTER(const void) fragments;
    POINTER(const void) facts;
    int first_column, lines, first_block, unused;
} ScannedShard;

typedef struct {
    Selection selection; /* first, so that the same address launches `keep_best` */
    Epilogue epilogue;
    POINTER(const ScannedShard) shards;
    POINTER(const void) queries; /* widened */
    POINTER(const void) query_fragments;
    POINTER(const void) query_facts;
    POINTER(void) aims;
    int shard_count, first_block, blocks; /* the chunk, in blocks of BLOCK_LINES */
    int depth, row_depth, fragment_depth, wide_type;
} Scan;
