/* A library for worker.c to load. Its work is in a function that the macro NAME names. That function is not
 * exported and directly follows one that is, so a careless lookup in the stripped library would give the
 * neighbour's name. */
void exported_neighbour(void) { __asm__ volatile(""); }

__attribute__((noinline, noclone)) static void NAME(long rounds) {
#ifdef HOLDS_A_SYMBOL
    /* This puts another symbol inside the function, before its loop. */
    __asm__ volatile(".type inner, %function; inner: nop; .size inner, . - inner");
#endif
    for (long i = 0; i < rounds; i++) __asm__ volatile("");
}

void entry(long rounds) {
    NAME(rounds);
    __asm__ volatile("");
}
