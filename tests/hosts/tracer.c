/* An output plugin that prints each call and record as a line of JSON.
 *
 * The variable FAIL names a call that is to fail. Three macros make the plugin unusable: MAJOR sets the
 * version that it accepts, LACKS_FINALIZE leaves out a function, and NEEDS_MORE adds an undefined symbol. */
#include <inttypes.h>
#include <perftap_plugin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef MAJOR
#define MAJOR PERFTAP_PLUGIN_VERSION_MAJOR
#endif

/* Prints the name of a call, and returns the status that the call is to return. */
static int end_call(const char *call) {
    const char *failing = getenv("FAIL");
    printf("{\"call\": \"%s\"}\n", call);
    fflush(stdout);
    return failing && !strcmp(failing, call) ? 42 : 0;
}

/* Prints a JSON string, or null. */
static void print_text(const char *text) {
    if (!text) {
        printf("null");
        return;
    }
    putchar('"');
    for (; *text; text++)
        printf((unsigned char)*text < ' ' || strchr("\"\\", *text) ? "\\u%04x" : "%c", *text);
    putchar('"');
}

static void print_record(const perftap_record *record) {
    static const char *const kinds[] = {"",        "begin",  "sample",  "interval",
                                        "counter", "region", "warning", "end"};
    if (record->size != sizeof *record) abort();
    printf("{\"kind\": \"%s\", \"window\": %u, \"pid\": %u, \"tid\": %u, \"rank\": %d, \"time\": %" PRIu64
           ", \"duration\": %" PRIu64 ", \"value\": %" PRIu64,
           kinds[record->kind], record->window, record->pid, record->tid, record->rank, record->time_unix_ns,
           record->duration_ns, record->value);
    printf(", \"host\": ");
    print_text(record->host);
    printf(", \"name\": ");
    print_text(record->name);
    printf(", \"why\": ");
    print_text(record->why);
    printf(", \"frames\": [");
    for (size_t i = 0; i < record->frame_count; i++) {
        printf("%s", i ? ", " : "");
        print_text(record->frames[i]);
    }
    puts("]}");
}

int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output) {
    (void)minor, (void)output;
    return major == MAJOR ? end_call("initialize") : PERFTAP_PLUGIN_WRONG_VERSION;
}

int perftap_plugin_write_records(const perftap_record *const *records, size_t count) {
    if (!count) abort();
    for (size_t i = 0; i < count; i++) print_record(records[i]);
    return end_call("write_records");
}

int perftap_plugin_write_record(const perftap_record *record) {
#ifdef NEEDS_MORE
    void from_another_library(void);
    from_another_library();
#endif
    print_record(record);
    return end_call("write_record");
}

#ifndef LACKS_FINALIZE
int perftap_plugin_finalize(void) { return end_call("finalize"); }
#endif
