/* libraries MODE LIBRARY...: runs each library's `plugin`, and treats the files badly. */
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/fanotify.h>

#include "workload.h"

static FRAME void own_work(void) { burn(0.3); }

static void *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library != NULL);
    return library;
}

static FRAME void run(void *library, double seconds) {
    void (*plugin)(double) = NULL;
    *(void **)&plugin = dlsym(library, "plugin");
    CHECK(plugin != NULL);
    plugin(seconds);
}

/* From here on, whoever opens this one file waits for an answer that never comes. */
static void hang_openers_of(const char *path) {
    int group = fanotify_init(FAN_CLASS_CONTENT, O_RDONLY);
    CHECK(group >= 0 && fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, path) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc > 2);
    if (is(argv[1], "swap")) {
        void *address = NULL;
        for (int i = 2; i < argc; i++) {
            void *library = load(argv[i]);
            CHECK(address == NULL || address == dlsym(library, "plugin"));
            address = dlsym(library, "plugin");
            run(library, 0.3);
            dlclose(library);
        }
    } else if (is(argv[1], "all")) {
        for (int i = 2; i < argc; i++) run(load(argv[i]), 0.01);
    } else if (is(argv[1], "maps")) {
        char command[64];
        load(argv[2]);
        snprintf(command, sizeof command, "cat /proc/%d/maps", getpid());
        CHECK(system(command) == 0);
    } else if (is(argv[1], "truncate")) {
        run(load(argv[2]), 0.3);
        CHECK(truncate(argv[2], 0) == 0);
    } else if (is(argv[1], "hang")) {
        void *library = load(argv[2]);
        hang_openers_of(argv[2]);
        wait_for_go();
        run(library, 0.3);
    } else {
        return 99;
    }
    own_work();
    /* Destructors would run code that may be gone. */
    _exit(0);
}
