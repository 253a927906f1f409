/* Brings part of a narrow row into the form that a register tile broadcasts. TARGET names the family. */
#include "halves.h"

#define PREPARE(name) TARGET static inline void name(void *restrict to, const void *restrict from, int32_t type, int64_t count)
#define COPY_AS(target, source, read) \
    for (int64_t at = 0; at < count; at++) ((target *)to)[at] = read(((const source *)from)[at])

/* Packed depth is padded to at most four elements. A run is a multiple of four, so the zeros always fit. */
#define PAD(type) for (int64_t at = count; at % 4; at++) ((type *)to)[at] = 0

#define PREPARE_REALS(name, real)                                          \
    PREPARE(name) {                                                        \
        if (type == TM_FLOAT16) COPY_AS(real, uint16_t, tm_from_float16);  \
        if (type == TM_BFLOAT16) COPY_AS(real, uint16_t, tm_from_bfloat16); \
        if (type == TM_FLOAT32) COPY_AS(real, float, );                    \
        if (type == TM_FLOAT64) COPY_AS(real, double, );                   \
        PAD(real);                                                         \
    }

PREPARE_REALS(prepare_floats, float)
PREPARE_REALS(prepare_doubles, double)

PREPARE(prepare_unchanged) {
    count *= tm_type_bytes(type);
    memcpy(to, from, count);
    PAD(uint8_t);
}

/* For an instruction that wants both sides signed. Python moves the zero point to match. */
PREPARE(prepare_signed_bytes) {
    COPY_AS(uint8_t, uint8_t, 0x80 ^);
    PAD(uint8_t);
}

/* Each four bytes become two words of 16-bit pairs, the even bytes and then the odd ones, like the wide side. */
PREPARE(prepare_byte_pairs) {
    uint32_t *words = to, quad;
    for (int64_t at = 0; at < count / 4; at++) {
        memcpy(&quad, (const char *)from + 4 * at, 4);
        words[2 * at] = quad & 0x00ff00ff, words[2 * at + 1] = quad >> 8 & 0x00ff00ff;
    }
    if (count % 4) {
        quad = 0, memcpy(&quad, (const char *)from + count / 4 * 4, count % 4);
        words[count / 4 * 2] = quad & 0x00ff00ff, words[count / 4 * 2 + 1] = quad >> 8 & 0x00ff00ff;
    }
}
