/* Preloaded into `perf record -a`: the kernel drops every sample of a process outside perf's PID namespace. */
#include <dlfcn.h>
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "workload.h"

#define SET(register, value) {BPF_ALU | BPF_MOV | BPF_K, (register), 0, 0, (int)(value)}

__attribute__((constructor)) static void spare_children(void) { unsetenv("LD_PRELOAD"); }

static void filter(int event) {
    struct stat own;
    CHECK(stat("/proc/self/ns/pid", &own) == 0);
    /* return bpf_get_ns_current_pid_tgid(device, inode, &ids, 8) == 0; */
    struct bpf_insn code[] = {
        SET(BPF_REG_1, own.st_dev),
        SET(BPF_REG_2, own.st_ino),
        {BPF_ALU64 | BPF_MOV | BPF_X, BPF_REG_3, BPF_REG_10, 0, 0},
        {BPF_ALU64 | BPF_ADD, BPF_REG_3, 0, 0, -8},
        SET(BPF_REG_4, 8),
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_get_ns_current_pid_tgid},
        {BPF_ALU64 | BPF_RSH | BPF_K, BPF_REG_0, 0, 0, 63},
        {BPF_ALU64 | BPF_XOR | BPF_K, BPF_REG_0, 0, 0, 1},
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    union bpf_attr load;
    memset(&load, 0, sizeof load);
    load.prog_type = BPF_PROG_TYPE_PERF_EVENT;
    load.insn_cnt = sizeof code / sizeof *code;
    load.insns = (unsigned long)code;
    load.license = (unsigned long)"Dual MIT/GPL";
    int program = (int)syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    CHECK(program >= 0 && ioctl(event, PERF_EVENT_IOC_SET_BPF, program) == 0 && close(program) == 0);
}

long syscall(long number, ...) {
    long words[6];
    va_list list;
    va_start(list, number);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses va_start in all but the first file of a run. */
    for (int index = 0; index < 6; index++) words[index] = va_arg(list, long);
    va_end(list);
    long (*real_syscall)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    long result = real_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
    /* perf opens its events disabled. */
    if (number == SYS_perf_event_open && result >= 0 && (int)words[1] == -1) filter((int)result);
    return result;
}
