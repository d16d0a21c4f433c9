/* Runs a file that it has copied into a memfd. "program FILE" executes it. "library FILE" loads plugin.c from it,
 * and calls that for 150 ms of CPU time. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **arguments) {
    assert(count == 3);
    int memory = memfd_create("payload", MFD_CLOEXEC);
    ssize_t copied = sendfile(memory, open(arguments[2], O_RDONLY), NULL, 1 << 30);
    assert(copied > 0);
    if (!strcmp(arguments[1], "program")) return fexecve(memory, arguments + 2, environ);

    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", memory);
    void *library = dlopen(path, RTLD_NOW);
    assert(library);
    while (clock() < 150 * (CLOCKS_PER_SEC / 1000)) ((void (*)(long))dlsym(library, "entry"))(2000000);
}
