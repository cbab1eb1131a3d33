/* own-jit: runs a loop from anonymous memory, twice at one address under two names, and keeps a perf map of it. */
#include <sys/mman.h>

#include "workload.h"

#ifdef __aarch64__
/* subs x0, x0, #1; b.ne .-4; ret */
static const unsigned char COUNT_DOWN[] = {0x00, 0x04, 0x00, 0xf1, 0xe1, 0xff, 0xff, 0x54, 0xc0, 0x03, 0x5f, 0xd6};
#else
/* dec %rdi; jnz .-3; ret */
static const unsigned char COUNT_DOWN[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
#endif

int main(void) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(map != NULL && code != MAP_FAILED);
    memcpy(code, COUNT_DOWN, sizeof COUNT_DOWN);
    void (*count_down)(long) = NULL;
    *(void **)&count_down = code;
    for (int tenant = 1; tenant <= 2; tenant++) {
        fprintf(map, "%lx %zx tenant %d\n", (unsigned long)code, sizeof COUNT_DOWN, tenant);
        fflush(map);
        REPEAT_FOR(1.0, count_down(300000));
    }
    fclose(map);
    return 0;
}
