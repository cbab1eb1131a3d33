/* heap-calls ROUNDS: each round calls every kind of allocator, for 10 blocks of 10,000 bytes in all, and leaks one of 100. */
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/wait.h>

#include "workload.h"

static void *volatile blocks[8];
static volatile size_t too_much = SIZE_MAX / 2;

static void *free_all(void *unused) {
    for (int i = 0; i < 8; i++) free(blocks[i]);
    return unused;
}

static FRAME void leaks(void) {
    static void *volatile leaked;
    leaked = malloc(100);
    /* A failure leaves the block as it was. */
    CHECK(realloc(leaked, too_much) == NULL);
    errno = 0;
    CHECK(malloc(too_much) == NULL && errno == ENOMEM);
}

static FRAME void allocates(void) {
    void *aligned = NULL;
    /* glibc's very first malloc sets errno on a machine that has no entropy yet. */
    void *first = malloc(400);
    errno = EDOM;
    blocks[0] = realloc(first, 1000);
    blocks[1] = calloc(10, 100);
    blocks[2] = reallocarray(NULL, 10, 150);
    CHECK(posix_memalign(&aligned, 256, 1000) == 0 && (uintptr_t)aligned % 256 == 0);
    blocks[3] = aligned;
    blocks[4] = aligned_alloc(64, 1024);
    blocks[5] = memalign(32, 976);
    blocks[6] = valloc(2000);
    blocks[7] = malloc(1000);
    CHECK(errno == EDOM);
}

static void run(int rounds) {
    for (int round = 0; round < rounds; round++) {
        pthread_t other;
        allocates();
        leaks();
        CHECK(pthread_create(&other, NULL, free_all, NULL) == 0 && pthread_join(other, NULL) == 0);
    }
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    int rounds = (int)number(argv[1]);
    if (argc > 2) {
        double start = seconds_of(CLOCK_MONOTONIC);
        for (int i = 0; i < rounds; i++) free(blocks[0] = malloc(32));
        report("nanoseconds", (seconds_of(CLOCK_MONOTONIC) - start) * 1e9 / rounds);
        return 0;
    }
    CHECK(dlerror() == NULL);
    run(rounds);
    if (fork() == 0) run(rounds), _exit(0);
    int status = 1;
    CHECK(wait(&status) > 0 && status == 0);
    return 0;
}
