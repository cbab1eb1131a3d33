/* job SIZE [WORK [MEMORY [serve]]]: a fixed amount of work and memory, unlike the other workloads. Size 1 takes about 100 ms.
 * WORK adds that part of all the computing to parse_row, and MEMORY that part of all the memory to build_index.
 * A job that serves computes again every second, for ever.
 * With -DREFACTORED, one function is renamed and another is merged into its caller. */
#include <sys/prctl.h>

#include "workload.h"

#define STEPS 44e6
#define BYTES (32 << 20)

#ifdef REFACTORED
#define hash_keys digest_keys
#endif

static unsigned table[4096];

/* A macro, so that the time is each function's own. */
#define COMPUTE(steps)                                                   \
    for (unsigned long left = (steps), state = 1; left > 0; left--) {    \
        state = state * 6364136223846793005UL + table[state >> 52] + 1;  \
        table[left % 4096] ^= (unsigned)state;                           \
    }

static FRAME void parse_row(double steps) {
    COMPUTE(steps); /* the hot line */
}

static FRAME void hash_keys(double steps) { COMPUTE(steps); }

#ifdef REFACTORED
static FRAME void write_rows(double steps) { COMPUTE(2 * steps); }
#else
static FRAME void escape_row(double steps) { COMPUTE(steps); }

static FRAME void write_rows(double steps) {
    COMPUTE(steps);
    escape_row(steps);
}
#endif

static FRAME void load_table(size_t bytes) { CHECK(memset(malloc(bytes), 1, bytes) != NULL); }
static FRAME void build_index(size_t bytes) { CHECK(memset(malloc(bytes), 2, bytes) != NULL); }

int main(int argc, char **argv) {
    CHECK(argc > 1 && prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    double size = number(argv[1]), work = argc > 2 ? number(argv[2]) : 0, memory = argc > 3 ? number(argv[3]) : 0;
    double bytes = BYTES * (size < 1 ? size : 1);
    load_table((size_t)(bytes * 0.75));
    build_index((size_t)(bytes * (0.25 + memory)));
    for (int round = 0; round < 4 || argc > 4; round += round < 4) {
        if (argc > 4) sleep(1);
        double steps = STEPS * size / 4;
        parse_row(steps * (0.25 + work));
        hash_keys(steps * 0.35);
        write_rows(steps * 0.2);
    }
    return 0;
}
