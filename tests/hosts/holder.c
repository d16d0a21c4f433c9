/* Holds and frees memory on command. Sizes are in MiB. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static char *held;
static size_t held_bytes;

static void hold(size_t mebibytes) {
    if (held) munmap(held, held_bytes);
    held = NULL;
    held_bytes = mebibytes << 20;
    if (!held_bytes) return;
    held = mmap(NULL, held_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (held == MAP_FAILED) abort();
    memset(held, 1, held_bytes);
}

/* Returns a descriptor. The child ends when that is closed. */
static int start_child(size_t mebibytes) {
    int to_child[2], from_child[2];
    char byte = 0;
    if (pipe(to_child) || pipe(from_child)) abort();
    if (!fork()) {
        close(to_child[1]);
        hold(mebibytes);
        _exit(write(from_child[1], &byte, 1) + read(to_child[0], &byte, 1) != 1);
    }
    if (read(from_child[0], &byte, 1) != 1) abort();
    return to_child[1];
}

int main(int count, char **arguments) {
    char verb[16];
    size_t number;
    int child = -1;
    (void)count;
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (scanf("%15s %zu", verb, &number) == 2) {
        if (!strcmp(verb, "hold")) hold(number);
        else if (!strcmp(verb, "child")) child = start_child(number);
        else if (!strcmp(verb, "reap")) {
            close(child);
            wait(NULL);
        } else if (!strcmp(verb, "exec")) execv(arguments[0], arguments);
        else abort();
        puts("done");
    }
}
