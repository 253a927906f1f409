/* Integer copies of float lines, with the norms that bound the error of the top-k scan. */
#include "scan.h"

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

static double total(const double *lanes) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

/* The margin covers the rounding of the sum of squares, of the cast, and of the bound's own arithmetic. */
static float norm_rounded_up(double square) { return (float)(sqrt(square) * (1 + 0x1p-18) + NORM_FLOOR); }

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

tm_size tm_size_of(const double *line, int64_t depth) {
    double squares[LANES] = {0}, peaks[LANES] = {0};
    EACH_BY_LANE(double x = fabs(line[at]); squares[lane] += x * x; peaks[lane] = x > peaks[lane] ? x : peaks[lane])
    tm_size size = {.square = total(squares)};
    for (int lane = 0; lane < LANES; lane++) size.peak = peaks[lane] > size.peak ? peaks[lane] : size.peak;
    size.length = norm_rounded_up(size.square);
    if (!(size.length <= MAX_NORM)) size = (tm_size){.length = INFINITY}; /* so it is always scored in full */
    return size;
}

static double rounded(double value) { return (value + 0x1.8p52) - 0x1.8p52; }

tm_copy tm_copy_to_bytes(const double *restrict line, int64_t depth, int32_t windowed, int8_t *restrict copy) {
    tm_size size = tm_size_of(line, depth);
    if (isinf(size.length)) return memset(copy, 0, depth), (tm_copy){0, INFINITY, INFINITY};
    float scale = fmax(fmax(MIN_SCALE, size.peak / 127), windowed ? scale_for_windows(line, depth) : 0);
    double inverse = 1.0 / scale, errors[LANES] = {0};
    EACH_BY_LANE(double level = rounded(line[at] * inverse), miss = line[at] - level * scale; errors[lane] += miss * miss;
                 copy[at] = (int8_t)(int32_t)level)
    float error = norm_rounded_up(total(errors));
    return (tm_copy){scale, error, size.length + error};
}

tm_copy tm_copy_to_words(const double *restrict line, int64_t depth, tm_size size, int16_t *restrict copy) {
    if (isinf(size.length)) return memset(copy, 0, depth * sizeof *copy), (tm_copy){0, INFINITY, INFINITY};
    float scale = fmax(MIN_SCALE, size.peak / tm_min(INT16_MAX, INT32_MAX / 128 / depth)); /* its sums fit 32 bits */
    double inverse = 1.0 / scale;
    for (int64_t at = 0; at < depth; at++) copy[at] = (int16_t)(int32_t)rounded(line[at] * inverse);
    float error = norm_rounded_up(depth * 0.25 * scale * scale);
    return (tm_copy){scale, error, size.length + error};
}

/* `prefix` was summed in float32, in any order, from the line rounded to float32. Each of its values is thus off by
   under (depth + 2) * 2**-24 |x|, as no axis is longer than 1. That goes into the error, and lengthens the tail. */
tm_copy tm_copy_prefix(tm_size line, int64_t depth, const float *prefix, int64_t prefix_depth, int32_t windowed, int8_t *copy) {
    double values[TM_MAX_PREFIX];
    for (int64_t at = 0; at < prefix_depth; at++) values[at] = prefix[at];
    tm_copy own = tm_copy_to_bytes(values, prefix_depth, windowed, copy);
    if (isinf(line.length) || isinf(own.length)) return memset(copy, 0, prefix_depth), (tm_copy){0, INFINITY, INFINITY};
    double drift = sqrt(prefix_depth) * (depth + 4) * 0x1p-24 * line.length + NORM_FLOOR;
    double kept = fmax(0, sqrt(tm_size_of(values, prefix_depth).square) - drift);
    float tail = norm_rounded_up(fmax(0, (double)line.length * line.length - kept * kept));
    return (tm_copy){own.scale, own.error + drift, own.length + drift, tail};
}

static void list(tm_copy copy, float *bounds, int64_t stride) {
    bounds[0] = copy.scale, bounds[stride] = copy.error, bounds[2 * stride] = copy.length;
}

void tm_quantize(const double *lines, int64_t count, int64_t depth, int8_t *copies, float *bounds,
                 int64_t bounds_stride) {
    for (int64_t line = 0; line < count; line++)
        list(tm_copy_to_bytes(lines + line * depth, depth, 0, copies + line * depth), bounds + line, bounds_stride);
}

void tm_quantize_prefixes(const double *lines, const float *prefixes, int64_t count, int64_t depth, int64_t prefix_depth,
                       int8_t *copies, float *bounds, int64_t bounds_stride) {
    for (int64_t line = 0; line < count; line++) {
        tm_size size = tm_size_of(lines + line * depth, depth);
        tm_copy copy = tm_copy_prefix(size, depth, prefixes + line * prefix_depth, prefix_depth, 0, copies + line * prefix_depth);
        list(copy, bounds + line, bounds_stride);
        bounds[3 * bounds_stride + line] = copy.tail;
    }
}
