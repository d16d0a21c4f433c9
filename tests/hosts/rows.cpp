// A job with inlined code and known phases. Each line of input is a verb and a number, and is answered with
// "done". `hash MS` and `sort MS` use that much CPU time, `nap MS` sleeps, and `hold MIB` maps and fills that
// much memory in place of what it held before. A second thread, "listener", is blocked throughout.
#include <perftap.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <string>
#include <thread>

#define NOINLINE __attribute__((noinline, noclone))
#define INLINE inline __attribute__((always_inline))

static volatile uint64_t result;

static INLINE uint64_t scramble(uint64_t value) {
    for (int round = 0; round < 16; round++) value = (value ^ (value >> 29)) * 0xbf58476d1ce4e5b9;
    return value;
}

static INLINE uint64_t fold(uint64_t value) {
    for (int round = 0; round < 8; round++) value = (value + (value >> 7)) * 0x94d049bb133111eb;
    return value;
}

extern "C" {

NOINLINE void hash_rows() {
    uint64_t hash = result;
    for (int row = 0; row < 20000; row++) hash = fold(scramble(hash + row));
    result = hash;
}

NOINLINE void sort_rows() {
    for (int row = 0; row < 500000; row++) __asm__ volatile("nop");
}

NOINLINE void take_nap(long ms) {
    perftap_region_begin("napping");
    usleep(1000 * ms);
    perftap_region_end();
}

NOINLINE void listen_for_work() {
    prctl(PR_SET_NAME, "listener");
    for (;;) pause();
}

NOINLINE void work_for(const char *region, void (*work)(), long ms) {
    auto cpu_ms = [] {
        timespec now;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        return now.tv_sec * 1000 + now.tv_nsec / 1000000;
    };
    perftap_region_begin(region);
    for (long end = cpu_ms() + ms; cpu_ms() < end;) work();
    perftap_region_end();
}
}

static void hold(size_t bytes) {
    static void *held;
    static size_t held_bytes;
    if (held_bytes) munmap(held, held_bytes);
    held_bytes = bytes;
    if (!bytes) return;
    held = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(held, 1, bytes);
}

int main() {
    std::thread(listen_for_work).detach();
    setvbuf(stdout, nullptr, _IOLBF, 0);
    puts("ready");
    char word[8];
    for (long number; scanf("%7s %ld", word, &number) == 2; puts("done")) {
        std::string verb = word;
        if (verb == "hash") work_for("hashing", hash_rows, number);
        if (verb == "sort") work_for("sorting", sort_rows, number);
        if (verb == "nap") take_nap(number);
        if (verb == "hold") hold(number << 20);
    }
}
