/* A row's part of the screen. See screen.h. */
#include "ranking.h"
#include "screen.h"

tm_screen tm_lay_out_screen(int64_t columns, uintptr_t *next) {
    /* The spare line keeps the arrays out of each other's cache sets. */
    int64_t bytes = tm_round_up(columns, 64) * sizeof(float) + TM_LINE;
    tm_screen screen = {tm_take(next, bytes)};
    float **arrays[] = {&screen.scales, &screen.errors, &screen.lengths, &screen.extras, &screen.addends};
    for (size_t index = 0; index < sizeof arrays / sizeof *arrays; index++) *arrays[index] = tm_take(next, bytes);
    for (int row = 0; row < TM_SCREENED_ROWS; row++) screen.marks[row] = tm_take(next, bytes / 32), screen.hits[row] = tm_take(next, bytes);
    return screen;
}

/* A step's value for a row, unless it is absent or among the lines' terms. */
static double step_of(const tm_job *job, tm_channel channel, int64_t row, double otherwise) {
    if (!channel.values || channel.by_column) return otherwise;
    row *= channel.by_row;
    return job->narrow_type == TM_FLOAT32 ? ((const float *)channel.values)[row] : ((const double *)channel.values)[row];
}

static double lowered(double value) { return value - fabs(value) * TM_ROUNDINGS; }

tm_screen_row tm_screen_row_of(const tm_job *job, int64_t row, const tm_weights *bound) {
    const tm_epilogue *epilogue = &job->epilogue;
    double sign = job->largest ? 1 : -1, per_sum = 1.0 / bound->scale, bias = step_of(job, epilogue->bias, row, 0);
    double factor = step_of(job, epilogue->scale, row, 1) * step_of(job, epilogue->row_norm, row, 1);
    double per_addend = epilogue->takes_root ? sign * bound->per_square / 2 : epilogue->bias.by_column / factor;
    tm_screen_row own = {
        bound->rest, 0, fabsf(bound->per_error) * per_sum, fabsf(bound->per_length) * per_sum, fabsf(bound->per_extra) * per_sum,
        per_addend * per_sum, lowered(-sign * bias), 1 / factor, per_sum, sign * bound->per_square * bound->square,
    };
    int is_moderate = own.per_error + own.per_length + own.per_extra + fabsf(own.per_addend) <= TM_MOST_WEIGHT &&
                      fabs(bias) <= TM_MOST_TERM && factor <= TM_MOST_FACTOR && factor >= 1 / TM_MOST_FACTOR;
    int is_linear = !(epilogue->takes_root && (epilogue->scale.by_column || epilogue->bias.by_column));
    return is_moderate && is_linear ? own : (tm_screen_row){.always_passes = 1, .per_error = 1};
}

/* By the result's type: more than a score can gain in being rounded, as a share of it and at least. */
static const double rounding_shares[] = {0x1p-10, 0x1p-7, TM_ROUNDINGS, TM_ROUNDINGS}, least_roundings[] = {0x1p-24, 0x1p-126, 0x1p-126, 0x1p-126};

/* Scores are signed here so that larger is better. */
float tm_least_for(const tm_job *job, const tm_screen_row *row, int64_t key) {
    const tm_epilogue *epilogue = &job->epilogue;
    double sign = job->largest ? 1 : -1, cutoff = sign * tm_value_of_key(job, key);
    double least = cutoff - fabs(cutoff) * rounding_shares[epilogue->out_type] - least_roundings[epilogue->out_type];
    int clamped_may_pass = least <= (job->largest ? epilogue->low : -epilogue->high);
    if (row->always_passes || clamped_may_pass || !(fabs(least) <= TM_MOST_TERM)) return -INFINITY;
    least = lowered(least + row->bias) * row->per_score;
    if (epilogue->takes_root) { /* |q - x|^2 = |q|^2 + |x|^2 - 2 q.x */
        double distance = fmax(0, sign * least);
        least = (lowered(sign * distance * distance) - row->square) / 2;
    }
    return lowered(least * row->per_sum) - 0x1p-100;
}
