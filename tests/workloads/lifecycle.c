/* lifecycle MODE ...: forks, execs and exits in the ways that trip profilers up. */
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "workload.h"

static FRAME void brief_work(void) { burn(0.005); }
static FRAME void before_exec(void) { burn(0.3); }
static FRAME void first_owner(void) { burn(0.2); }
static FRAME void second_owner(void) { burn(0.2); }
static FRAME void named_work(void) { burn(0.3); }

static FRAME void slice(void) { REPEAT_FOR(100e-6, count_to(5000)); }

/* Shared with the children. A slice overruns by its last step, which is slow in a new process. */
static uint64_t *slices_ns;

static void timed_slice(void) {
    double start = cpu_seconds();
    slice();
    uint64_t spent_ns = (uint64_t)((cpu_seconds() - start) * 1e9);
    __atomic_add_fetch(slices_ns, spent_ns, __ATOMIC_RELAXED);
}

static FRAME void *slice_then_wait(void *barrier) {
    timed_slice();
    pthread_barrier_wait(barrier);
    return NULL;
}

/* They are all alive at once. */
static void start_threads(unsigned count) {
    static pthread_barrier_t barrier;
    pthread_t *threads = calloc(count + 1, sizeof *threads);
    CHECK(threads != NULL && pthread_barrier_init(&barrier, NULL, count) == 0);
    for (unsigned i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, slice_then_wait, &barrier) == 0);
    for (unsigned i = 0; i < count; i++) pthread_join(threads[i], NULL);
    free((void *)threads);
}

static FRAME void *outlives_leader(void *unused) {
    wait_for_go();
    burn(0.5);
    return unused;
}

/* Where the accessed bit is left to software, BPF cannot read a page that a child has not touched. */
static void touch_outer_frames(void) {
    for (const volatile char *at = __builtin_frame_address(0); (size_t)at < (size_t)environ; at += 64) (void)*at;
}

static pid_t in_child(void (*work)(void), char **command) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        if (work) touch_outer_frames(), work();
        if (command) execvp(command[0], command);
        _exit(0);
    }
    CHECK(waitpid(child, NULL, 0) == child);
    return child;
}

/* Only in a PID namespace of its own. */
static void reuse_pid(void) {
    pid_t first = in_child(first_owner, NULL);
    FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");
    CHECK(getpid() < 100 && last != NULL && fprintf(last, "%d", first - 1) > 0 && fclose(last) == 0);
    CHECK(in_child(second_owner, NULL) == first);
}

static double charged(int who) {
    struct rusage usage;
    getrusage(who, &usage);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) + (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    pthread_t thread;
    if (is(argv[1], "brief")) {
        brief_work();
        return 0;
    } else if (is(argv[1], "repeat")) {
        for (int i = 0; i < (int)number(argv[2]); i++) in_child(NULL, argv + 3);
    } else if (is(argv[1], "forks") || is(argv[1], "threads")) {
        slices_ns = mmap(NULL, sizeof *slices_ns, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        CHECK(slices_ns != MAP_FAILED);
        if (is(argv[1], "threads")) start_threads((unsigned)number(argv[2]));
        for (int i = 0; is(argv[1], "forks") && i < (int)number(argv[2]); i++) in_child(timed_slice, NULL);
        report("slices", (double)*slices_ns / 1e9);
    } else if (is(argv[1], "fork-exec")) {
        in_child(before_exec, argv + 2);
    } else if (is(argv[1], "reuse-pid")) {
        reuse_pid();
    } else if (is(argv[1], "rename")) {
        prctl(PR_SET_NAME, argv[2]);
        named_work();
    } else if (is(argv[1], "leader-exits")) {
        CHECK(pthread_create(&thread, NULL, outlives_leader, NULL) == 0);
        pthread_exit(NULL);
    } else {
        return 99;
    }
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    report("peak", (double)children.ru_maxrss * 1024);
    report("cpu", charged(RUSAGE_SELF) + charged(RUSAGE_CHILDREN));
    return 0;
}
