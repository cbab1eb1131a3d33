/* holding MODE [MIB [wait]]: holds and gives up known amounts of memory. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "workload.h"

#define MIB ((size_t)1 << 20)

static void *volatile sink;

INLINE char *reserved(size_t bytes, int advice) {
    char *start = mmap(NULL, bytes + 2 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    start += -(size_t)start % (2 * MIB);
    CHECK(madvise(start, bytes, advice) == 0);
    return start;
}

INLINE char *filled(size_t bytes, int advice) { return memset(reserved(bytes, advice), 1, bytes); }

static FRAME void keeps(size_t mib) {
    /* Or khugepaged may merge some of it, which then has no owner. */
    CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    for (size_t i = 0; i < mib * 64; i++) sink = memset(malloc(16 << 10), 1, 16 << 10);
}

static FRAME void churns(size_t mib) {
    for (size_t i = 0; i < mib / 64; i++) free(sink = memset(malloc(64 * MIB), 1, 64 * MIB));
}

static FRAME char *takes_huge_pages(void) { return filled(64 * MIB, MADV_HUGEPAGE); }
static FRAME char *takes_pages(void) { return filled(64 * MIB, MADV_NOHUGEPAGE); }
static FRAME void takes_more(void) { sink = filled(32 * MIB, MADV_NOHUGEPAGE); }
static FRAME void takes_few(void) { sink = filled((size_t)777 * 4096, MADV_NOHUGEPAGE); }

/* Splits each huge page, and frees this much of it. */
static void splits(char *start, size_t freed) {
    for (size_t at = 0; at < 64 * MIB; at += 2 * MIB) CHECK(madvise(start + at, 4096, MADV_COLD) == 0 && madvise(start + at, freed, MADV_DONTNEED) == 0);
}

/* The child has the last reference to the pages, so it is the one that frees them. */
static void frees_in_child(char *start) {
    int done[2];
    char byte;
    CHECK(pipe(done) == 0);
    if (fork() == 0) _exit(close(done[1]) + (int)read(done[0], &byte, 1));
    CHECK(munmap(start, 64 * MIB) == 0 && close(done[1]) == 0 && wait(NULL) > 0);
}

static FRAME void writes_file(const char *path) {
    static char block[1 << 16];
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    for (int i = 0; i < 512; i++) CHECK(write(file, block, sizeof block) > 0);
    CHECK(close(file) == 0);
}

static FRAME void fills_pipes(void) {
    static char block[1 << 20];
    for (int i = 0, ends[2]; i < 16; i++) CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, sizeof block) > 0 && write(ends[1], block, sizeof block) > 0);
}

/* Nobody listens, so the kernel drops each datagram in the interrupt that receives it. */
static FRAME void sends(void) {
    static char datagram[60 << 10];
    struct sockaddr_in nobody = {.sin_family = AF_INET, .sin_port = htons(9), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    for (int i = 0; i < 1000; i++) {
        int sender = socket(AF_INET, SOCK_DGRAM, 0);
        CHECK(sendto(sender, datagram, sizeof datagram, 0, (struct sockaddr *)&nobody, sizeof nobody) > 0 && close(sender) == 0);
    }
}

static FRAME void runs_away(void) {
    for (;;) sink = filled(MIB, MADV_NOHUGEPAGE);
}

/* Leaves free memory in pieces that are too small for a huge page, between pages that cannot be moved. */
static void fragments(void) {
    char *start = filled(400 * MIB, MADV_NOHUGEPAGE);
    CHECK(mlock(start, 400 * MIB) == 0);
    for (size_t at = 0; at < 400 * MIB; at += 64 << 10) CHECK(munmap(start + at, 32 << 10) == 0);
}

#define PAGE 4096
#define SCATTERED_PAGES 16384

static FRAME void touches_kept(volatile char *page) { *page = 1; }
static FRAME void touches_freed(volatile char *page) { *page = 1; }

static uint64_t frame_of(int pagemap, const char *page) {
    uint64_t entry;
    CHECK(pread(pagemap, &entry, sizeof entry, (off_t)((size_t)page / PAGE * sizeof entry)) == sizeof entry);
    return entry & ((1ULL << 55) - 1);
}

/* Two functions take 32 MiB each, among a ballast that then leaves holes. The kernel moves the pages, and one's are freed. */
static void is_moved(int to_other_node, size_t ballast_mib) {
    static uint64_t frames[SCATTERED_PAGES];
    size_t half = (size_t)SCATTERED_PAGES / 2 * PAGE, moved = 0;
    size_t ballast_bytes = ballast_mib * MIB + PAGE;
    char *start = reserved(2 * half, MADV_NOHUGEPAGE), *ballast = reserved(ballast_bytes, MADV_NOHUGEPAGE);
    int pagemap = open("/proc/self/pagemap", O_RDONLY), compact = open("/proc/sys/vm/compact_memory", O_WRONLY);
    for (size_t at = 0, freed = 0, taken = 0; at < half; at += PAGE) {
        touches_kept(start + at);
        if ((at + PAGE) % (MIB / 8) != 0) continue;
        for (; freed <= at; freed += PAGE) touches_freed(start + half + freed);
        for (; taken < at * ballast_mib / 32; taken += PAGE) ballast[taken] = 1;
    }
    for (size_t page = 0; page < SCATTERED_PAGES; page++) frames[page] = frame_of(pagemap, start + page * PAGE);
    CHECK(munmap(ballast, ballast_bytes) == 0);
    unsigned long nodes = 2;
    CHECK(to_other_node ? syscall(SYS_mbind, start, 2 * half, MPOL_BIND, &nodes, 3, MPOL_MF_MOVE) == 0 : write(compact, "1", 1) == 1);
    for (size_t page = 0; page < SCATTERED_PAGES; page++) moved += frames[page] != frame_of(pagemap, start + page * PAGE);
    printf("moved %f\n", (double)moved / SCATTERED_PAGES);
    CHECK(munmap(start + half, half) == 0);
}

/* The same for huge pages, which compaction leaves alone. */
static void huge_pages_are_moved(void) {
    unsigned long nodes = 2;
    char *start = takes_huge_pages();
    CHECK(syscall(SYS_mbind, start, 64 * MIB, MPOL_BIND, &nodes, 3, MPOL_MF_MOVE | MPOL_MF_STRICT) == 0 && munmap(start, 16 * MIB) == 0);
}

/* Lets khugepaged merge 64 MiB that are in use, and fill up 64 MiB that hardly are. Then a quarter of the former is freed. */
static void is_merged(void) {
    char *dense = takes_pages(), *sparse = reserved(64 * MIB, MADV_NOHUGEPAGE);
    for (size_t at = 0; at < 64 * MIB; at += 2 * MIB) sparse[at] = 1;
    CHECK(madvise(dense, 64 * MIB, MADV_HUGEPAGE) == 0 && madvise(sparse, 64 * MIB, MADV_HUGEPAGE) == 0);
    wait_for_go();
    CHECK(munmap(dense, 16 * MIB) == 0 && usleep(400000) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    size_t mib = argc > 2 ? (size_t)number(argv[2]) : 0;
    char *older = is(argv[1], "older") ? takes_pages() : NULL;
    if (is(argv[1], "fragment")) fragments();
    if (argc > 3) wait_for_go();
    if (is(argv[1], "churn")) churns(mib / 2), keeps(256), churns(mib / 2);
    if (is(argv[1], "split")) splits(takes_huge_pages(), mib * MIB);
    if (is(argv[1], "child")) frees_in_child(takes_pages()), takes_more();
    if (is(argv[1], "kinds")) writes_file("kept"), writes_file("removed"), fills_pipes(), takes_more(), wait_for_go();
    if (is(argv[1], "send")) sends();
    if (is(argv[1], "few")) takes_few();
    if (is(argv[1], "oom")) takes_more(), runs_away();
    if (is(argv[1], "waits")) takes_pages(), wait_for_go();
    if (is(argv[1], "merged")) is_merged();
    if (is(argv[1], "compacted") || is(argv[1], "rebound")) is_moved(is(argv[1], "rebound"), mib);
    if (is(argv[1], "rebound-huge")) huge_pages_are_moved();
    if (older) takes_more(), munmap(older, 48 * MIB), usleep(400000);
    return 0;
}
