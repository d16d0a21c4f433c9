/* Times pairs of calls for the `regions` benchmark. Each line of input is "CASE PAIRS", and the answer is the
 * time of one pair in nanoseconds, or -1 if a call failed. The cases are:
 *
 *   time    the beginning and end of a region
 *   calls   two calls of a library function that does almost nothing
 *   apart   a region, with a system call after its beginning and after its end
 *   gaps    only those two system calls
 *   reads   two reads of a group of counters
 *   papi    the beginning and end of a high-level region of PAPI */
#define _GNU_SOURCE
#include <gnu/libc-version.h>
#include <linux/perf_event.h>
#include <papi.h>
#include <perftap.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int open_counter(int config, int leader) {
    struct perf_event_attr attr = {
        .size = sizeof attr, .type = PERF_TYPE_SOFTWARE, .config = config, .exclude_kernel = 1};
    attr.read_format = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
    return syscall(SYS_perf_event_open, &attr, 0, -1, leader, 0);
}

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void) {
    char what[16];
    long pairs, counts[8], failed = 0;
    int group = open_counter(PERF_COUNT_SW_TASK_CLOCK, -1);
    open_counter(PERF_COUNT_SW_PAGE_FAULTS, group);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (scanf("%15s %ld", what, &pairs) == 2) {
        double began = now_ns();
#define CASE(name)                                                                                           \
    if (!strcmp(what, name))                                                                                 \
        for (long i = 0; i < pairs; i++)
        CASE("time") {
            perftap_region_begin("solve");
            perftap_region_end();
        }
        CASE("calls") {
            (void)!gnu_get_libc_release();
            (void)!gnu_get_libc_release();
        }
        CASE("apart") {
            perftap_region_begin("solve");
            getppid();
            perftap_region_end();
            getppid();
        }
        CASE("gaps") {
            getppid();
            getppid();
        }
        CASE("reads") {
            failed |= read(group, counts, sizeof counts) < 0 || read(group, counts, sizeof counts) < 0;
        }
        CASE("papi") {
            failed |= PAPI_hl_region_begin("solve") != PAPI_OK || PAPI_hl_region_end("solve") != PAPI_OK;
        }
        printf("%f\n", failed ? -1 : (now_ns() - began) / pairs);
        failed = 0;
    }
}
