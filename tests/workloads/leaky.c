/* leaky SECONDS MIB_A_MINUTE: leaks slowly in one function, while another takes and frees memory as fast as it can. */
#include <sys/mman.h>

#include "workload.h"

#define PAGE 4096
#define CHURNED (16 << 20)

INLINE char *reserve(size_t bytes) {
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && madvise(start, bytes, MADV_NOHUGEPAGE) == 0);
    return start;
}

static FRAME void churn(char *start) {
    for (volatile char *at = start; at < start + CHURNED; at += PAGE) *at = 1;
}

static FRAME void leak(volatile char *page) { *page = 1; }

int main(int argc, char **argv) {
    CHECK(argc > 2);
    double seconds = number(argv[1]), bytes_a_second = number(argv[2]) * (1 << 20) / 60, start = seconds_of(CLOCK_MONOTONIC);
    char *churned = reserve(CHURNED), *leaked = reserve((size_t)(seconds * bytes_a_second) + PAGE);
    for (size_t bytes = 0;;) {
        double age = seconds_of(CLOCK_MONOTONIC) - start;
        if (age > seconds) return 0;
        for (; (double)bytes < age * bytes_a_second; bytes += PAGE) leak(leaked + bytes);
        churn(churned);
        CHECK(madvise(churned, CHURNED, MADV_DONTNEED) == 0);
    }
}
