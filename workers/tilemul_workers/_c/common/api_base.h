/* What every native operation shares. Python reads the api_*.h files too, so they hold no directives. */

/* Instruction-set features, as bits. A family's bit covers all that its baseline kernels use. */
enum {
    TM_AVX2 = 1,         /* with FMA and F16C */
    TM_AVX512 = 2,       /* F, BW, DQ and VL */
    TM_AVX_VNNI = 4,
    TM_AVX512_VNNI = 8,
    TM_AVX512_BF16 = 16,
    TM_NEON = 32,
    TM_NEON_DOT = 64,
    TM_NEON_I8MM = 128,
    TM_AMX_INT8 = 256, /* each with its AVX-512 counterpart */
    TM_AMX_BF16 = 512
};

/* The features that this CPU has. A build by an old toolchain may hold no kernels for some. */
uint32_t tm_cpu_features(void);

/* While a read-only mapping of a file has a guard, pages that the file has lost read as zeros. */
typedef struct tm_guard tm_guard;
tm_guard *tm_guard_begin(const void *start, size_t nbytes);
void tm_guard_end(tm_guard *guard);
