/* Puts two pieces of code in anonymous memory, as a JIT compiler does, and prints their addresses. With the
 * argument "memfd" they are in a memfd that it has closed, and with "shared" in shared memory. With
 * "secret" the program makes itself not dumpable.
 *
 * Each line of input, "PIECE MS", runs one piece for that much CPU time. An MS of 0 instead replaces the piece
 * with other code. The test writes the program's perf map. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define PIECE_BYTES 256

/* The linker defines these around the sections that hold `spin` and `mix`. */
extern const char __start_template[], __stop_template[], __start_replacement[], __stop_replacement[];

__attribute__((used, section("template"))) static void spin(long rounds) {
    for (long i = 0; i < rounds; i++) __asm__ volatile("");
}

__attribute__((used, section("replacement"))) static long mix(long rounds) {
    unsigned long x = 0x0123456789abcdef;
    while (rounds--) x = (x * 0x7654321) ^ (x >> 7);
    return x;
}

static void install(char *piece, const char *start, const char *stop) {
    memcpy(piece, start, stop - start);
    __builtin___clear_cache(piece, piece + PIECE_BYTES);
}

static char *map_code(const char *kind) {
    if (!strcmp(kind, "secret")) prctl(PR_SET_DUMPABLE, 0);
    int flags = (!strcmp(kind, "shared") ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, file = -1;
    if (!strcmp(kind, "memfd")) {
        flags = MAP_SHARED;
        file = memfd_create("code", 0);
        if (ftruncate(file, 1 << 20)) return NULL;
    }
    char *code = mmap(NULL, 2 * PIECE_BYTES, PROT_READ | PROT_WRITE | PROT_EXEC, flags, file, file < 0 ? 0 : 1 << 16);
    close(file);
    return code;
}

int main(int count, char **arguments) {
    char *code = map_code(count > 1 ? arguments[1] : "");
    for (int piece = 0; piece < 2; piece++) install(code + piece * PIECE_BYTES, __start_template, __stop_template);
    setlinebuf(stdout);
    printf("ready\n%p %p\n", (void *)code, (void *)(code + PIECE_BYTES));
    for (long piece, ms; scanf("%ld %ld", &piece, &ms) == 2; puts("done")) {
        if (ms == 0) install(code + piece * PIECE_BYTES, __start_replacement, __stop_replacement);
        for (clock_t end = clock() + ms * (CLOCKS_PER_SEC / 1000); clock() < end;)
            ((void (*)(long))(code + piece * PIECE_BYTES))(2000000);
    }
}
