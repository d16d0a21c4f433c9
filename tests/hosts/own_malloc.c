/* Replaces malloc with an allocator that is safe only for the main thread, and counts the calls from other
 * threads.
 *
 * An empty line of input prints that count. Any other line names a library to load. If the library is
 * libperftap.so, the program also starts an agent and begins a region. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Alignas(4096) char arena[64 << 20];
static size_t used;
static _Atomic int foreign_calls;

static void check_thread(void) {
    if (syscall(SYS_gettid) != getpid()) foreign_calls++;
}

/* Takes the next free bytes of the arena, and stores the size before them for `realloc`. */
void *aligned_alloc(size_t alignment, size_t size) {
    check_thread();
    size_t start = (used + sizeof size + alignment - 1) / alignment * alignment;
    if (start + size > sizeof arena) return NULL;
    used = start + size;
    memcpy(arena + start - sizeof size, &size, sizeof size);
    return arena + start;
}

void *malloc(size_t size) { return aligned_alloc(16, size); }

void *calloc(size_t count, size_t size) { return aligned_alloc(16, count * size); }

void *memalign(size_t alignment, size_t size) { return aligned_alloc(alignment, size); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    return (*block = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}

/* Frees nothing, but exits if the block comes from another allocator. */
void free(void *block) {
    check_thread();
    if (block && (size_t)((char *)block - arena) >= sizeof arena) _exit(99);
}

void *realloc(void *block, size_t size) {
    size_t old = 0;
    void *moved = aligned_alloc(16, size);
    if (block) memcpy(&old, (char *)block - sizeof old, sizeof old);
    if (block && moved) memcpy(moved, block, old < size ? old : size);
    free(block);
    return moved;
}

static const char *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return dlerror();
    int (*init)(const char *) = dlsym(library, "perftap_init");
    void (*begin)(const char *) = dlsym(library, "perftap_region_begin");
    if (init && init(NULL)) return "no agent";
    if (begin) begin("main");
    return "done";
}

int main(void) {
    char line[4096];
    setlocale(LC_ALL, "C.UTF-8");
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        for (volatile int spin = 0; spin < 3000000; spin++) {}
        if (*line) puts(load(line));
        else printf("%d\n", foreign_calls);
    }
}
