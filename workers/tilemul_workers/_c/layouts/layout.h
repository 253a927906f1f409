/* A move: the strided copy that every part of a pack or an unpack comes down to.
 *
 *     layout.c -> layout_axes.c -> layout_walk.c -> (layout_stream.c) -> layout_dispatch.c -> a tile function
 */
#pragma once
#include "tilemul.h"

enum { TM_AXES = 4, TM_BLOCK_BYTES = 64 << 10 };

typedef struct {
    int64_t count;
    int64_t to_stride, from_stride; /* bytes */
} tm_axis;

/* Copies one unit, a run of bytes that is contiguous on both sides, for each index of the axes. */
typedef struct {
    char *to;
    const char *from;
    int64_t unit_bytes;
    tm_axis axes[TM_AXES];
} tm_move;

/* The same copy with the largest unit and the fewest axes, in the order in which the target stores them. */
tm_move tm_simplify(tm_move move);

/* Any move. The source must not overlap the target. */
void tm_run_move(tm_move move, uint32_t features);

/* A part of a simplified move that fits the cache. */
void tm_run_block(tm_move block, uint32_t features);

/* As `tm_run_block`, but writes past the cache, and meanwhile fetches the source of `next`. The block holds
 * at most TM_BLOCK_BYTES, unless it is a single unit. Call `tm_finish_streams` after the last. */
void tm_stream_block(tm_move block, tm_move next, uint32_t features);
void tm_finish_streams(void);

static inline int64_t tm_move_bytes(const tm_move *move) {
    int64_t bytes = move->unit_bytes;
    for (int axis = 0; axis < TM_AXES; axis++) bytes *= move->axes[axis].count;
    return bytes;
}

/* Which side is contiguous along which axis. */
enum { TM_TO_ALONG_0 = 1, TM_FROM_ALONG_0 = 2, TM_FROM_ALONG_1 = 4, TM_FROM_STILL = 8 };

/* Runs axes 0, 1 and 2 of a move. The other fields are its conditions; zero sets none. */
typedef struct {
    void (*run)(const tm_move *move);
    uint32_t needs;                         /* instruction sets */
    uint32_t pattern;                       /* contiguity */
    int32_t unit_bytes, least_unit_bytes;
    int32_t least_counts[2];                /* of axes 0 and 1 */
    int32_t to_line_bytes, from_line_bytes; /* the target's stride on axis 1, the source's on axis 0 */
} tm_tile_function;

/* Best first. The last one sets no condition that a move could fail. */
extern const tm_tile_function tm_tile_functions[];

static inline int64_t tm_abs(int64_t a) { return a < 0 ? -a : a; }

/* The order in which a transpose visits its cells. */
typedef struct {
    tm_axis inner, outer;
    int64_t inner_step, outer_step;
} tm_sweep;

/* Lines far apart tend to share a cache set, so follow the side that has them and finish each at once. */
static inline tm_sweep tm_plan_sweep(const tm_move *move, int64_t step0, int64_t step1) {
    const tm_axis *axes = move->axes;
    int target_is_sparser = axes[1].to_stride > tm_abs(axes[0].from_stride);
    if (axes[1].count == step1 || (axes[0].count > step0 && target_is_sparser))
        return (tm_sweep){axes[0], axes[1], step0, step1};
    return (tm_sweep){axes[1], axes[0], step1, step0};
}

/* The value of some type at an address of any alignment. */
#define TM_AT(type, address) (((struct __attribute__((packed)) { type value; } *)(address))->value)

/* The portable family's vectors, which a compiler maps to whatever its target has. */
typedef uint8_t tm_u8x16 __attribute__((vector_size(16)));
typedef uint16_t tm_u16x8 __attribute__((vector_size(16)));
typedef uint32_t tm_u32x4 __attribute__((vector_size(16)));
typedef uint64_t tm_u64x2 __attribute__((vector_size(16)));
#if defined(__clang__)
#define TM_SHUFFLE(type, a, b, ...) (tm_u8x16)__builtin_shufflevector((type)a, (type)b, __VA_ARGS__)
#else
#define TM_SHUFFLE(type, a, b, ...) (tm_u8x16)__builtin_shuffle((type)a, (type)b, (type){__VA_ARGS__})
#endif
