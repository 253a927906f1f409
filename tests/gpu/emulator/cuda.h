/* Enough of CUDA, and the names in `instructions.cuh`, for a host compiler to build the kernels' own source. */
#include <math.h>

#include <cstring>

#include "block.h"

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

/* What the driver finds by a kernel's name. */
#define EMULATED(name, Arguments)                                                                  \
    extern "C" void name##_call(const void *arguments) { name(*(const Arguments *)arguments); } \
    extern "C" const size_t name##_bytes = sizeof(Arguments);

template <class To, class From> inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
#ifdef __F16C__ /* GCC has _Float16 on x86 only from version 12 */
typedef short EightHalves __attribute__((vector_size(16)));
typedef float FourFloats __attribute__((vector_size(16)));
inline float from_float16(unsigned short bits) { return __builtin_ia32_vcvtph2ps(EightHalves{(short)bits})[0]; }
inline unsigned short to_float16(float value) { return __builtin_ia32_vcvtps2ph(FourFloats{value}, 0)[0]; }
#else
inline float from_float16(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short to_float16(float value) { return same_bits<unsigned short>((_Float16)value); }
#endif
inline float __double2float_rd(double value) { return (float)value > value ? nextafterf((float)value, -INFINITY) : (float)value; }
#define __fmaf_rn __builtin_fmaf
#define __fma_rn __builtin_fma
#define __fsqrt_rn __builtin_sqrtf
#define __dsqrt_rn __builtin_sqrt
#define __ffs __builtin_ffs

/* Only one fiber runs at a time. */
template <class T> inline T atomicAdd(T *total, T value) {
    T before = *total;
    *total += value;
    return before;
}

template <class Layout> inline Layout &shared_memory() { return *(Layout *)emulated_shared; }
inline void __syncthreads() { emulated_barrier(0); }
inline int __syncthreads_count(int vote) { return emulated_barrier(vote); }

/* The copy lands as late as it may, and until then its target holds rubbish. Both ends are touched here, where the
   sanitizers can see their bounds and alignment. */
inline void begin_copy(void *to, const void *from) {
    *(volatile __int128 *)to = ~*(const volatile __int128 *)from;
    emulated_begin_copy(to, from);
}
inline void close_copy_group() { emulated_close_copy_group(); }
template <int PENDING> inline void await_copy_groups() { emulated_await_copy_groups(PENDING); }

template <class T> inline T __shfl_xor_sync(unsigned, T value, int distance) {
    struct Lane {
        T given, taken;
        int distance;
    } own = {value, value, distance};
    emulated_meeting(&own, [](void **lanes) {
        for (int at = 0; at < 32; at++) ((Lane *)lanes[at])->taken = ((Lane *)lanes[at ^ ((Lane *)lanes[at])->distance])->given;
    });
    return own.taken;
}

/* mma.m16n8k32 with signed bytes, by the fragment layouts in the PTX manual. Lane 4 g + t holds
     of A: rows g and g + 8 from depth 4 t, and then the same from depth 16 + 4 t;
     of B: column g from depth 4 t, and from depth 16 + 4 t;
     of the sums: columns 2 t and 2 t + 1 of row g, and then of row g + 8. */
struct ByteProductLane {
    int *sums;
    unsigned a[4], b[2];
};

__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) static void byte_products_together(void **given) {
    ByteProductLane **lanes = (ByteProductLane **)given;
    short a[16][32], b[8][32];
    for (int lane = 0; lane < 32; lane++)
        for (int byte = 0; byte < 4; byte++) {
            int group = lane / 4, at = lane % 4 * 4 + byte;
            for (int word = 0; word < 4; word++) a[group + word % 2 * 8][at + word / 2 * 16] = (signed char)(lanes[lane]->a[word] >> 8 * byte);
            for (int word = 0; word < 2; word++) b[group][at + word * 16] = (signed char)(lanes[lane]->b[word] >> 8 * byte);
        }
    for (int lane = 0; lane < 32; lane++)
        for (int word = 0; word < 4; word++) {
            int sum = 0;
            for (int at = 0; at < 32; at++) sum += a[lane / 4 + word / 2 * 8][at] * b[lane % 4 * 2 + word % 2][at];
            lanes[lane]->sums[word] += sum;
        }
}

inline void add_byte_products(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    ByteProductLane own = {sums, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    emulated_meeting(&own, byte_products_together);
}
