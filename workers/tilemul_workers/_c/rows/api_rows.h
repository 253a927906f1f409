/* Row functions: what a neural network does between its products, in float32.
 *
 * No result depends on the other rows, the threads or the kernel family. `family` is a family's feature bit, or 0
 * for the portable one. Any thread may call them. Those with a result give TM_DONE or TM_NO_MEMORY. */

enum { TM_EXP, TM_LOG, TM_TANH, TM_ERF, TM_SIGMOID, TM_SILU, TM_GELU, TM_GELU_TANH, TM_SIN, TM_COS, TM_SQRT, TM_RSQRT };

/* An array of four dimensions. Its strides count bytes. */
typedef struct {
    const char *values;
    int64_t strides[4];
} tm_strided;

/* The arrays are batch x heads x positions x features. Features are contiguous in `value` and `out`. */
typedef struct {
    tm_strided query, key, value, out;
    tm_strided mask; /* batch x heads x queries x keys, or NULL: bools that allow a key, or floats that are added */
    int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
    float scale;
    int32_t mask_is_bool, is_causal;
} tm_attention;

/* Two dimensions of items, each rows x depth by depth x columns. `out` is contiguous. */
typedef struct {
    tm_strided a, b;
    float *out;
    int64_t outer, inner, rows, depth, columns;
} tm_chained;

void tm_map(tm_pool *pool, uint32_t family, int32_t function, const float *in, float *out, int64_t count);
void tm_power(tm_pool *pool, uint32_t family, const float *bases, const float *exponents, float *out, int64_t count);
/* Layer normalization if it `centres`, and otherwise RMS. `weight` and `bias` may be NULL. */
void tm_normalize(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t rows, int64_t width, const float *weight,
                  const float *bias, float epsilon, int32_t centres);
void tm_softmax(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t rows, int64_t width, int32_t takes_log);
/* Sums outer x length x inner values over the middle axis, and divides. */
void tm_sum(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t outer, int64_t length, int64_t inner, double divisor);
int32_t tm_chain_product(tm_pool *pool, uint32_t family, const tm_chained *product);
int32_t tm_attend(tm_pool *pool, uint32_t family, const tm_attention *attention);
