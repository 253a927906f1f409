/* Turns a finished job's short heaps into sorted rows. `TopK.best` is the specification, and takes a dozen NumPy
   calls, each of them slow in the caches that a search leaves behind. */
#include "engine.h"

int64_t tm_order_best(const tm_job *job, char *values, int64_t *indices) {
    int64_t k = job->k, bytes = tm_type_bytes(job->epilogue.out_type), blanks = 0;
    for (int64_t line = 0; line < job->result_lines; line++) {
        tm_candidate *heap = &job->heaps[line * k];
        /* Worst first, which a heap nearly is. */
        for (int64_t next = 1; next < k; next++) {
            tm_candidate moved = heap[next];
            int64_t slot = next;
            for (; slot && (heap[slot - 1].key > moved.key || (heap[slot - 1].key == moved.key && heap[slot - 1].index < moved.index)); slot--)
                heap[slot] = heap[slot - 1];
            heap[slot] = moved;
        }
        for (int64_t slot = k; slot--; values += bytes) {
            memcpy(values, &heap[slot].bits, bytes);
            blanks += (*indices++ = heap[slot].index) == INT64_MAX;
        }
    }
    return blanks;
}
