/* A family's vectors of floats, for the loops that turn comparisons into lists of positions. */
#define INLINED TARGET static inline __attribute__((always_inline))

#if defined(FOR_AVX512)
#define LANES 16
#define MULTIPLY_ADD _mm512_fmadd_ps
#define BITS_AT_LEAST(values, limits) _mm512_cmp_ps_mask(values, limits, _CMP_GE_OQ)
#elif defined(FOR_AVX2)
#define LANES 8
#define MULTIPLY_ADD _mm256_fmadd_ps
#define BITS_AT_LEAST(values, limits) _mm256_movemask_ps(_mm256_cmp_ps(values, limits, _CMP_GE_OQ))
#else
#define LANES 4
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define BITS_AT_LEAST(values, limits) bits_of((values) >= (limits))
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));

#if LANES == 4
INLINED uint32_t bits_of(ints comparison) {
#if defined(__x86_64__)
    return _mm_movemask_ps((floats)comparison);
#elif defined(__aarch64__)
    return vaddvq_s32(comparison & (ints){1, 2, 4, 8});
#else
    return (comparison[0] & 1) | (comparison[1] & 2) | (comparison[2] & 4) | (comparison[3] & 8);
#endif
}
#endif

/* Lists the positions of the bits, and gives their number. Two are written whether or not they exist, since a branch on
   that would often be mispredicted. */
INLINED int64_t list_bits(uint64_t bits, int64_t start, int32_t *hits) {
    int64_t count = __builtin_popcountll(bits);
    for (int spare = 0; spare < 2; spare++, bits &= bits - 1) *hits++ = start + __builtin_ctzll(bits | 1ull << 63);
    for (; bits; bits &= bits - 1) *hits++ = start + __builtin_ctzll(bits);
    return count;
}
