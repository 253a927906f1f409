/* Every instruction that C++ has no word for. The tests' emulator gives these same names to a host compiler. */
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) unsigned char shared_bytes[];

template <class Layout> DEVICE Layout &shared_memory() { return *(Layout *)shared_bytes; }

/* Begins to copy 16 bytes from global to shared memory. */
DEVICE void begin_copy(void *to, const void *from) {
    unsigned address = (unsigned)__cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until this thread's copies are done, but for its latest PENDING groups. */
template <int PENDING> DEVICE void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* The warp adds 16 x 32 by 32 x 8 signed bytes to 16 x 8 sums. */
DEVICE void add_byte_products(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#endif
