/* What the workloads share. They go by CPU time, so their shares are the same on any machine. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __clang__
#define FRAME __attribute__((noinline))
#else
#define FRAME __attribute__((noipa))
#endif
#define INLINE static inline __attribute__((always_inline))

#define CHECK(condition)        \
    do {                        \
        if (!(condition)) {     \
            perror(#condition); \
            exit(99);           \
        }                       \
    } while (0)

/* Runs `step` again and again, for this much of the thread's CPU time. */
#define REPEAT_FOR(seconds, step)                                          \
    for (double end = cpu_seconds() + (seconds); cpu_seconds() < end;) {   \
        step;                                                              \
    }

INLINE double seconds_of(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

INLINE double cpu_seconds(void) { return seconds_of(CLOCK_THREAD_CPUTIME_ID); }

INLINE void count_to(int limit) {
    for (int i = 0; i < limit; i++) __asm__ volatile("");
}

INLINE void burn(double seconds) { REPEAT_FOR(seconds, count_to(200000)); }

INLINE int is(const char *word, const char *mode) { return strcmp(word, mode) == 0; }

INLINE double number(const char *text) { return strtod(text, NULL); }

/* Tells the test a fact, as a line `name value`. */
INLINE void report(const char *name, double value) {
    printf("%s %.9f\n", name, value);
    fflush(stdout);
}

/* Waits for a line on standard input, or for its end. */
INLINE void wait_for_go(void) {
    char line[16];
    report("ready", 1);
    CHECK(read(0, line, sizeof line) >= 0);
}
