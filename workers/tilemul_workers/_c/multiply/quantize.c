/* Int8 copies of float lines, with the norms that bound the error of the top-k scan. */
#include "engine.h"

/* Scales and norms stay within these, so that nothing underflows or overflows while a bound is computed in
   float32. The floor on norms also covers what the float product itself can lose to underflow. */
#define MIN_SCALE 0x1p-40
#define NORM_FLOOR 0x1p-60
#define MAX_NORM 0x1p50

/* Sums are kept in several lanes, which lets the compiler use vectors. */
#define LANES 8
#define EACH_BY_LANE(...)                                                               \
    for (int64_t start = 0; start + LANES <= depth; start += LANES)                     \
        for (int64_t lane = 0, at = start; lane < LANES; lane++, at++) { __VA_ARGS__; } \
    for (int64_t lane = 0, at = depth - depth % LANES; at < depth; lane++, at++) { __VA_ARGS__; }

/* The margin covers the rounding of the sum of squares, of the cast, and of the bound's own arithmetic. */
static float norm_rounded_up(const double *squares) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    return (float)(sqrt(total) * (1 + 0x1p-18) + NORM_FLOOR);
}

/* The least scale at which the levels of one sign, in one 16-bit lane of one window, add up to at most 128.
   Rounding adds at most a half to each. See _generator/multiply/windows.py. */
static double scale_for_windows(const double *line, int64_t depth) {
    double scale = 0;
    for (int64_t start = 0; start < depth; start += TM_WINDOW_DEPTH) {
        double sums[4] = {0}, counts[4] = {0};
        for (int64_t at = start; at < tm_min(depth, start + TM_WINDOW_DEPTH); at++) {
            int slot = (at & 2) + (line[at] < 0);
            sums[slot] += fabs(line[at]), counts[slot] += 1;
        }
        for (int slot = 0; slot < 4; slot++) scale = fmax(scale, sums[slot] / (128 - counts[slot] / 2));
    }
    return scale;
}

static void quantize_line(const double *restrict line, int64_t depth, int32_t windowed, int8_t *restrict copy,
                          float *bounds, int64_t bounds_stride) {
    double squares[LANES] = {0}, errors[LANES] = {0}, peaks[LANES] = {0}, least = MIN_SCALE;
    EACH_BY_LANE(double x = fabs(line[at]); squares[lane] += x * x; peaks[lane] = x > peaks[lane] ? x : peaks[lane])
    float length = norm_rounded_up(squares);
    if (!(length <= MAX_NORM)) { /* or not finite: an infinite bound has it always scored again */
        memset(copy, 0, depth);
        bounds[0] = 0, bounds[bounds_stride] = bounds[2 * bounds_stride] = INFINITY;
        return;
    }
    for (int lane = 0; lane < LANES; lane++) least = fmax(least, peaks[lane] / 127);
    float scale = windowed ? fmax(least, scale_for_windows(line, depth)) : least;
    double inverse = 1.0 / scale;
    EACH_BY_LANE(double level = (line[at] * inverse + 0x1.8p52) - 0x1.8p52; /* rounded to nearest */
                 double miss = line[at] - level * scale; errors[lane] += miss * miss; copy[at] = (int8_t)(int32_t)level)
    float error = norm_rounded_up(errors);
    bounds[0] = scale, bounds[bounds_stride] = error, bounds[2 * bounds_stride] = length + error; /* |x| and |x'| */
}

void tm_quantize(const double *lines, int64_t count, int64_t depth, int32_t windowed, int8_t *copies, float *bounds,
                 int64_t bounds_stride) {
    for (int64_t line = 0; line < count; line++)
        quantize_line(lines + line * depth, depth, windowed, copies + line * depth, bounds + line, bounds_stride);
}
