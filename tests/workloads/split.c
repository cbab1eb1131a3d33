/* split SECONDS [wait]: spends its time 50/30/20 in three functions. */
#include "workload.h"

#define ROUNDS 4

FRAME void exported(void) {}

static FRAME void half(double seconds) { burn(seconds * 0.5); }
static FRAME void third(double seconds) { burn(seconds * 0.3); }
static FRAME void fifth(double seconds) { burn(seconds * 0.2); }

static FRAME void run(double seconds) {
    for (int round = 0; round < ROUNDS; round++) {
        half(seconds / ROUNDS);
        third(seconds / ROUNDS);
        fifth(seconds / ROUNDS);
    }
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    if (argc > 2) wait_for_go();
    exported();
    run(number(argv[1]));
    report("cpu", cpu_seconds());
    return 0;
}
