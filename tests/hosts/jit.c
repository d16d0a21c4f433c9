/* Puts two pieces of code in anonymous memory, as a JIT compiler does, and prints their addresses. Each line
 * of input, "PIECE MS", runs one piece for that much CPU time. The test writes the program's perf map. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define PIECE_BYTES 256

/* The linker defines these around the section that holds `spin`. */
extern const char __start_template[], __stop_template[];

__attribute__((used, section("template"))) static void spin(long rounds) {
    for (long i = 0; i < rounds; i++) __asm__ volatile("");
}

int main(void) {
    char *code =
        mmap(NULL, 2 * PIECE_BYTES, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int piece = 0; piece < 2; piece++)
        memcpy(code + piece * PIECE_BYTES, __start_template, __stop_template - __start_template);
    __builtin___clear_cache(code, code + 2 * PIECE_BYTES);
    setlinebuf(stdout);
    printf("ready\n%p %p\n", (void *)code, (void *)(code + PIECE_BYTES));
    for (long piece, ms; scanf("%ld %ld", &piece, &ms) == 2; puts("done"))
        for (clock_t end = clock() + ms * (CLOCKS_PER_SEC / 1000); clock() < end;)
            ((void (*)(long))(code + piece * PIECE_BYTES))(2000000);
}
