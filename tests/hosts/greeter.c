/* A user's own preloaded library, which must keep working beside perftap's. It prints a line at each
 * `fork`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

pid_t fork(void) {
    if (write(1, "the user's fork\n", 16) < 0) return -1;
    return ((pid_t (*)(void))dlsym(RTLD_NEXT, "fork"))();
}
