/* A library whose work is in a function called NAME, which is not exported, right after one that is. */
void exported_neighbour(void) { __asm__ volatile(""); }

__attribute__((noinline, noclone)) static void NAME(long rounds) {
#ifdef HOLDS_A_SYMBOL
    __asm__ volatile(".type inner, %function; inner: nop; .size inner, . - inner");
#endif
    for (long i = 0; i < rounds; i++) __asm__ volatile("");
}

void entry(long rounds) {
    NAME(rounds);
    __asm__ volatile("");
}
