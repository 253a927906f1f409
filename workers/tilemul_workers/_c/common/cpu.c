/* Asks the CPU, and the operating system that must save its registers, which kernels may run. */
#include "tilemul.h"

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

static int has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* Linux lets a process use the matrix unit only once it has asked, and may refuse. */
static int may_use_amx(void) {
#if defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return 0;
#endif
}

uint32_t tm_cpu_features(void) {
    uint32_t a, b, c, d, saved_state, features = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
    if (!has_all(saved_state, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return 0;
    features |= TM_AVX2;
    if (has_all(saved_state, 0xe6) && has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        features |= TM_AVX512 | (c & bit_AVX512VNNI ? TM_AVX512_VNNI : 0);
    int has_amx = has_all(d, 1u << 22 | 1u << 24 | 1u << 25) && has_all(saved_state, 3u << 17);
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d)) {
        if (a & 1u << 4) features |= TM_AVX_VNNI;
        if (a & 1u << 5 && features & TM_AVX512) features |= TM_AVX512_BF16;
    }
    if (has_amx && has_all(features, TM_AVX512_VNNI | TM_AVX512_BF16) && may_use_amx()) features |= TM_AMX_INT8 | TM_AMX_BF16;
    return features;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

uint32_t tm_cpu_features(void) {
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return TM_NEON;
    return TM_NEON | TM_NEON_DOT | (getauxval(AT_HWCAP2) & 1 << 13 ? TM_NEON_I8MM : 0); /* older headers lack HWCAP2_I8MM */
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

uint32_t tm_cpu_features(void) {
    int has_i8mm = 0;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &(size_t){sizeof has_i8mm}, NULL, 0);
    return TM_NEON | TM_NEON_DOT | (has_i8mm ? TM_NEON_I8MM : 0);
}

#elif defined(__aarch64__)
uint32_t tm_cpu_features(void) { return TM_NEON; }

#else
uint32_t tm_cpu_features(void) { return 0; }
#endif
