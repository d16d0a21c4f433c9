/* An output plugin that prints each call and record as a line of JSON.
 * FAIL names a call to fail in; -DMAJOR and -DLACKS_FINALIZE and -DNEEDS_MORE make it unfit. */
#include <inttypes.h>
#include <perftap_plugin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef MAJOR
#define MAJOR PERFTAP_PLUGIN_VERSION_MAJOR
#endif

static int end_call(const char *call) {
    const char *failing = getenv("FAIL");
    printf("{\"call\": \"%s\"}\n", call);
    fflush(stdout);
    return failing && !strcmp(failing, call) ? 42 : 0;
}

static void print_text(const char *text) {
    if (!text) { printf("null"); return; }
    putchar('"');
    for (; *text; text++) printf((unsigned char)*text < ' ' || strchr("\"\\", *text) ? "\\u%04x" : "%c", *text);
    putchar('"');
}

static void print(const perftap_record *r) {
    static const char *const kinds[] = {"", "begin", "sample", "interval", "counter", "region", "warning", "end"};
    if (r->size != sizeof *r) abort();
    printf("{\"kind\": \"%s\", \"window\": %u, \"pid\": %u, \"tid\": %u, \"rank\": %d, \"time\": %" PRIu64
           ", \"duration\": %" PRIu64 ", \"value\": %" PRIu64,
           kinds[r->kind], r->window, r->pid, r->tid, r->rank, r->time_unix_ns, r->duration_ns, r->value);
    printf(", \"host\": "), print_text(r->host);
    printf(", \"name\": "), print_text(r->name);
    printf(", \"why\": "), print_text(r->why);
    printf(", \"frames\": [");
    for (size_t i = 0; i < r->frame_count; i++) printf("%s", i ? ", " : ""), print_text(r->frames[i]);
    puts("]}");
}

int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output) {
    (void)minor, (void)output;
    return major == MAJOR ? end_call("initialize") : PERFTAP_PLUGIN_WRONG_VERSION;
}

int perftap_plugin_write_records(const perftap_record *const *records, size_t count) {
    if (!count) abort();
    for (size_t i = 0; i < count; i++) print(records[i]);
    return end_call("write_records");
}

int perftap_plugin_write_record(const perftap_record *record) {
#ifdef NEEDS_MORE
    void from_another_library(void);
    from_another_library();
#endif
    print(record);
    return end_call("write_record");
}

#ifndef LACKS_FINALIZE
int perftap_plugin_finalize(void) { return end_call("finalize"); }
#endif
