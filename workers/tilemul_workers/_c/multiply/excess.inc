/* Makes the byte multiply of x86 CPUs without VNNI exact. It adds two neighbouring products in 16 bits, which
   saturates only if the two unsigned bytes add up to more than 256. So whatever a pair has above 256 is taken out
   of the copied row, and multiplied apart. Activations after a ReLU have few such pairs. */

#define EXCESS_CHUNK 32

TARGET static int64_t count_excess(const uint8_t *row, int64_t count) {
    uint16_t found = 0;
    for (int64_t at = 0; at < count / 2; at++) found += (uint16_t)(row[2 * at] + row[2 * at + 1]) > 256;
    return found;
}

TARGET static int64_t take_excess(char *rows, int64_t row_count, int64_t count, tm_excess *excess) {
    int64_t found = 0, pairs = count / 2, most = row_count * count * TM_EXCESS_PER_ROW / (4 * TM_RUN);
    for (int32_t number = 0; number < row_count; number++) {
        uint8_t *row = (uint8_t *)rows + number * TM_NARROW_STRIDE(4);
        if (!count_excess(row, count)) continue;
        for (int64_t start = 0; start < pairs; start += EXCESS_CHUNK) {
            if (start + EXCESS_CHUNK <= pairs && !count_excess(row + 2 * start, 2 * EXCESS_CHUNK)) continue;
            for (int64_t at = 2 * start; at < 2 * tm_min(pairs, start + EXCESS_CHUNK); at += 2) {
                int value = row[at] + row[at + 1] - 256;
                if (value <= 0) continue;
                if (found == most) return -1;
                excess[found++] = (tm_excess){number, at, value};
                row[at] -= value;
            }
        }
    }
    return found;
}

TARGET static void add_excess(const tm_excess *excess, int64_t count, const char *panel, char *sums, int64_t sums_stride) {
    typedef uint32_t words __attribute__((vector_size(32), aligned(1)));
    typedef int32_t signed_words __attribute__((vector_size(32), aligned(1)));
    for (const tm_excess *each = excess; each < excess + count; each++) {
        const words *quads = (const words *)(panel + each->at / 4 * TM_LINE);
        signed_words *to = (signed_words *)(sums + each->row * sums_stride);
        for (int half = 0; half < 2; half++)
            to[half] += ((signed_words)(quads[half] << (24 - each->at % 4 * 8)) >> 24) * each->value;
    }
}
