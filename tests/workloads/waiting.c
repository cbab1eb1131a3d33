/* waiting MODE [COUNT]: blocks for known times. */
#include <pthread.h>

#include "workload.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int pipes[2][2];

INLINE void pause_for(double seconds) { usleep((useconds_t)(seconds * 1e6)); }

static FRAME void sleeps(void) { pause_for(1); }
static FRAME void waits_for_lock(void) { pthread_mutex_lock(&lock); }
static FRAME void computes(void) { burn(0.3); }
static FRAME void holds_lock(void) { pause_for(3); }
static FRAME void naps_briefly(void) { pause_for(0.00005); }
static FRAME void naps_long(void) { pause_for(0.3); }
static FRAME void waits_for_ever(void) { wait_for_go(); }

static FRAME void *waiter(void *unused) {
    sleeps();
    waits_for_lock();
    computes();
    return unused;
}

static void *echo(void *unused) {
    char byte;
    while (read(pipes[0][0], &byte, 1) == 1) CHECK(write(pipes[1][1], &byte, 1) == 1);
    return unused;
}

/* Two threads that hand a byte back and forth, with a little work in between. */
static void ping_pong(int rounds) {
    pthread_t thread;
    char byte = 0;
    CHECK(pipe(pipes[0]) == 0 && pipe(pipes[1]) == 0 && pthread_create(&thread, NULL, echo, NULL) == 0);
    double start = seconds_of(CLOCK_MONOTONIC);
    for (int i = 0; i < rounds; i++) {
        count_to(60000);
        CHECK(write(pipes[0][1], &byte, 1) == 1 && read(pipes[1][0], &byte, 1) == 1);
    }
    report("seconds", seconds_of(CLOCK_MONOTONIC) - start);
}

/* Long blocks at the very place, and stack depth, at which the thread blocks all the time. */
static void mixed_naps(void) {
    double brief = 0;
    for (int round = 0; round < 3; round++) {
        double start = seconds_of(CLOCK_MONOTONIC), cpu = cpu_seconds();
        while (seconds_of(CLOCK_MONOTONIC) < start + 0.4) naps_briefly();
        brief += seconds_of(CLOCK_MONOTONIC) - start - (cpu_seconds() - cpu);
        naps_long();
    }
    report("brief", brief);
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    if (is(argv[1], "lock")) {
        pthread_t thread;
        pthread_mutex_lock(&lock);
        CHECK(pthread_create(&thread, NULL, waiter, NULL) == 0);
        holds_lock();
        pthread_mutex_unlock(&lock);
        pthread_join(thread, NULL);
    } else if (is(argv[1], "ping-pong")) {
        ping_pong((int)number(argv[2]));
    } else if (is(argv[1], "mixed")) {
        mixed_naps();
    } else if (is(argv[1], "stuck")) {
        waits_for_ever();
    } else {
        return 99;
    }
    return 0;
}
