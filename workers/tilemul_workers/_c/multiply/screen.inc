/* The loops of the screen. See screen.h. */
#include "screen.h"

static inline int32_t is_moderate(float factor) { return (factor >= 1 / TM_MOST_FACTOR) & (factor <= TM_MOST_FACTOR); }

/* Runs a statement for each column of a chunk, with `value` read from a channel that varies by column. */
#define EACH_OF(channel, ...)                                                                                                   \
    do {                                                                                                                        \
        if (job->narrow_type == TM_FLOAT32) EACH(float value = ((const float *)(channel).values)[column + at]; __VA_ARGS__)     \
        else EACH(double value = ((const double *)(channel).values)[column + at]; __VA_ARGS__)                                  \
    } while (0)

/* Sets the scales to the factors by which the epilogue multiplies each column, with NaN for an extreme one. */
TARGET static void take_column_steps(const tm_job *job, int64_t column, int64_t count, tm_screen *screen) {
    const tm_epilogue *epilogue = &job->epilogue;
    float *restrict factors = screen->scales, *restrict addends = screen->addends, sign = job->largest ? 1 : -1;
    EACH(factors[at] = 1)
    if (epilogue->column_norm.values) EACH_OF(epilogue->column_norm, factors[at] = (is_moderate(value) | (value == 0)) ? (float)value : NAN);
    if (epilogue->scale.by_column) EACH_OF(epilogue->scale, factors[at] *= is_moderate(value) ? (float)value : NAN);
    if (!epilogue->bias.by_column) return;
    /* A huge bias that masks its column is raised, and so stays within the limit. */
    EACH_OF(epilogue->bias, float bias = sign * value < -TM_MOST_TERM / 2 ? -TM_MOST_TERM / 2 : sign * value;
            addends[at] = bias + TM_ROUNDINGS * __builtin_fabsf(bias));
}

/* No step of the next loop reads what another writes. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Runs a statement in a loop of its own for each value of a flag, which the compiler then knows. */
#define KNOWING(flag, ...) if (flag) { flag = 1; __VA_ARGS__ } else { __VA_ARGS__ }

TARGET static void prepare_screen(const tm_job *job, const tm_copies *given, int64_t column, int64_t count, tm_screen *screen) {
    const tm_epilogue *epilogue = &job->epilogue;
    tm_copies lines = *given;
    int32_t zero = job->scan->row_zero;
    int has_steps = !lines.squares && (epilogue->column_norm.values || epilogue->scale.by_column || epilogue->bias.by_column);
    screen->has_offsets = zero, screen->has_extras = lines.extras != NULL, screen->has_addends = lines.squares || epilogue->bias.by_column;
    if (has_steps) take_column_steps(job, column, count, screen);
    tm_screen own = *screen;
    const float *addends = lines.squares ? lines.squares : own.addends;
    float direction = tm_direction(job);
    KNOWING(has_steps, KNOWING(own.has_extras, KNOWING(own.has_addends, INDEPENDENT EACH(
        float factor = has_steps ? own.scales[at] : 1, error = lines.errors[at] * factor, length = lines.lengths[at] * factor;
        float extra = own.has_extras ? lines.extras[at] * factor : 0, addend = own.has_addends ? addends[at] : 0;
        float scale = lines.scales[at] * factor * direction;
        int32_t fits = length + extra + __builtin_fabsf(addend) <= TM_MOST_TERM;
        own.offsets[at] = zero * lines.sums[at];
        own.scales[at] = fits ? scale : 0, own.errors[at] = fits ? error : INFINITY, own.lengths[at] = fits ? length : 0;
        if (own.has_extras) own.extras[at] = fits ? extra : 0;
        if (own.has_addends) own.addends[at] = fits ? addend : 0;
    ))))
    for (int64_t at = count; at % 16; at++) own.offsets[at] = 0; /* so that the spare lanes do not overflow */
}

#define AT(type, array) (*(const type *)((array) + at))
#define EACH_ROW _Pragma("GCC unroll 4") for (int row = 0; row < rows; row++)

/* Several rows share each vector of a line's terms. */
INLINED void mark(tm_screen lines, const tm_screen_row *const *given, const float *given_least, int rows, const char *sums, int64_t stride, int64_t count) {
    tm_screen_row weights[TM_SCREENED_ROWS];
    float least[TM_SCREENED_ROWS];
    EACH_ROW weights[row] = *given[row], least[row] = given_least[row];
    for (int64_t start = 0; start < count; start += 16) {
        uint16_t bits[TM_SCREENED_ROWS] = {0};
        _Pragma("GCC unroll 4") for (int64_t part = 0, at = start; part < 16; part += LANES, at += LANES) {
            floats zero = {0}, scales = AT(floats, lines.scales), errors = AT(floats, lines.errors), lengths = AT(floats, lines.lengths);
            floats extras = lines.has_extras ? AT(floats, lines.extras) : zero, addends = lines.has_addends ? AT(floats, lines.addends) : zero;
            ints offsets = lines.has_offsets ? AT(ints, lines.offsets) : (ints){0};
            EACH_ROW {
                ints sum = AT(ints, (const int32_t *)(sums + row * stride)) - (lines.has_offsets ? offsets : weights[row].rest - (ints){0});
                floats value = MULTIPLY_ADD(weights[row].per_length - zero, lengths, weights[row].per_error * errors);
                if (lines.has_extras) value = MULTIPLY_ADD(weights[row].per_extra - zero, extras, value);
                if (lines.has_addends) value = MULTIPLY_ADD(weights[row].per_addend - zero, addends, value);
                value = MULTIPLY_ADD(__builtin_convertvector(sum, floats), scales, value);
                bits[row] |= BITS_AT_LEAST(value, least[row] - zero) << part;
            }
        }
        EACH_ROW lines.marks[row][start / 16] = bits[row];
    }
}

TARGET static void screen(tm_screen *given, const tm_screen_row *const *weights, const float *least, int rows, const char *sums, int64_t stride, int64_t count) {
    tm_screen lines = *given;
    KNOWING(lines.has_offsets, KNOWING(lines.has_extras, KNOWING(lines.has_addends,
        if (rows == 1) mark(lines, weights, least, 1, sums, stride, count);
        else mark(lines, weights, least, TM_SCREENED_ROWS, sums, stride, count);
    )))
    for (int row = 0; row < rows; row++) {
        int64_t found = 0;
        for (int64_t start = 0; start < count; start += 64) {
            uint64_t bits;
            memcpy(&bits, lines.marks[row] + start / 16, sizeof bits);
            found += list_bits(count - start < 64 ? bits & ~(-1ull << (count - start)) : bits, start, lines.hits[row] + found);
        }
        given->hit_counts[row] = found;
    }
}
