// Spends 0.6 s of CPU time on three lines of `work`: 3 parts and 1 part in inlined code, and 2 parts in a call.
#include <time.h>

static volatile unsigned long sink;
static volatile int rounds = 20000;

static inline __attribute__((always_inline)) unsigned long scramble(unsigned long x, int count) {
  while (count--) x = x * x + 1; // The inlined line.
  return x;
}

__attribute__((noinline)) unsigned long helper(unsigned long x) { return scramble(x, 2 * rounds); }

__attribute__((noinline)) void work(void) {
  // The line without code.
  while (clock() < CLOCKS_PER_SEC * 6 / 10) {
    sink = scramble(sink, 3 * rounds); // Three parts.
    sink = scramble(sink, rounds);     // One part.
    sink = helper(sink);               // The call.
  }
} // The end of work.

int main(void) { work(); }
