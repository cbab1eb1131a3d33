/* pages small|huge|threads|faults|loop|lazy: touches a known amount of memory. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "workload.h"

#define MIB ((size_t)1 << 20)

static FRAME char *reserve(size_t bytes, int advice) {
    char *start = mmap(NULL, bytes + 2 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    start += -(size_t)start % (2 * MIB);
    CHECK(madvise(start, bytes, advice) == 0);
    return start;
}

INLINE void touch(volatile char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 4096) start[at] = 1;
}

static FRAME void touch_much(char *start) { touch(start, 256 * MIB); }
static FRAME void touch_little(char *start) { touch(start, 64 * MIB); }
static FRAME void release_much(char *start) { CHECK(munmap(start, 256 * MIB) == 0); }

static void *touch_own(void *start) {
    touch(start, 128 * MIB);
    return NULL;
}

static FRAME void faulting(void) {
    char *start = reserve(MIB, MADV_NOHUGEPAGE);
    REPEAT_FOR(0.25, (touch(start, MIB), madvise(start, MIB, MADV_DONTNEED)));
}

static FRAME void computing(void) { burn(0.25); }

/* The kernel's own count, from a line such as `RssAnon: 12 kB`. */
static double bytes_in(const char *path, const char *key) {
    char line[256];
    double bytes = 0;
    FILE *file = fopen(path, "r");
    CHECK(file != NULL);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0) bytes = number(line + strlen(key)) * 1024;
    fclose(file);
    return bytes;
}

static double held_bytes(void) {
    return bytes_in("/proc/self/smaps_rollup", "Anonymous:") + bytes_in("/proc/self/status", "VmPTE:");
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    if (is(argv[1], "faults")) {
        struct rusage usage;
        for (int round = 0; round < 3; round++) faulting(), computing();
        getrusage(RUSAGE_SELF, &usage);
        report("faults", (double)(usage.ru_minflt + usage.ru_majflt));
        return 0;
    }
    if (is(argv[1], "lazy")) {
        /* The kernel can reclaim these pages, with no disk and no swap. */
        for (int round = 0; round < 48; round++) {
            char *start = reserve(16 * MIB, MADV_NOHUGEPAGE);
            touch(start, 16 * MIB);
            CHECK(madvise(start, 16 * MIB, MADV_FREE) == 0 && usleep(30000) == 0);
        }
        return 0;
    }
    if (is(argv[1], "loop")) {
        char *start = reserve(4 * MIB, MADV_NOHUGEPAGE);
        double before = seconds_of(CLOCK_MONOTONIC);
        for (int round = 0; round < 1024; round++) touch(start, 4 * MIB), madvise(start, 4 * MIB, MADV_DONTNEED);
        report("seconds", seconds_of(CLOCK_MONOTONIC) - before);
        return 0;
    }
    if (is(argv[1], "threads")) {
        pthread_t other;
        CHECK(pthread_create(&other, NULL, touch_own, reserve(128 * MIB, MADV_NOHUGEPAGE)) == 0);
        touch_own(reserve(128 * MIB, MADV_NOHUGEPAGE));
        CHECK(pthread_join(other, NULL) == 0);
        report("held", held_bytes());
        return 0;
    }
    int advice = is(argv[1], "huge") ? MADV_HUGEPAGE : MADV_NOHUGEPAGE;
    char *much = reserve(256 * MIB, advice), *little = reserve(64 * MIB, advice);
    reserve(512 * MIB, advice);
    touch_much(much);
    touch_little(little);
    report("held", held_bytes());
    report("huge", bytes_in("/proc/self/smaps_rollup", "AnonHugePages:"));
    release_much(much);
    return 0;
}
