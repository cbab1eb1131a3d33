/* as-nobody CAPABILITY,... COMMAND...: runs a command as user 65534, with the capabilities of these numbers. */
#include <grp.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "workload.h"

#define NOBODY 65534

int main(int argc, char **argv) {
    CHECK(argc > 2);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2] = {{0, 0, 0}, {0, 0, 0}};
    unsigned long long wanted = 0;
    for (char *word = strtok(argv[1], ","); word; word = strtok(NULL, ",")) wanted |= 1ULL << (int)number(word);
    for (int i = 0; i < 2; i++) sets[i].effective = sets[i].permitted = sets[i].inheritable = (unsigned)(wanted >> (32 * i));
    CHECK(prctl(PR_SET_KEEPCAPS, 1) == 0 && setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    CHECK(syscall(SYS_capset, &header, sets) == 0);
    for (int capability = 0; capability < 64; capability++)
        if (wanted >> capability & 1) CHECK(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0) == 0);
    CHECK(execvp(argv[2], argv + 2) == 0);
    return 99;
}
