/* An output plugin: a shared library that `perftap export --plugin LIB` feeds with records.
 * It runs in the controller, never in the job, and is called from one thread.
 *
 * A minor version only adds kinds of record, and fields at the end of perftap_record. A plugin that
 * reads a later minor version's field checks `minor`, or the record's `size`. */
#ifndef PERFTAP_PLUGIN_H
#define PERFTAP_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PERFTAP_PLUGIN_VERSION_MAJOR 1
#define PERFTAP_PLUGIN_VERSION_MINOR 0

/* What perftap_plugin_initialize returns for a version that the plugin was not written for. */
#define PERFTAP_PLUGIN_WRONG_VERSION (-1)

/* A window's records come between its BEGIN and its END. Pass over kinds that you do not know. */
enum {
    PERFTAP_RECORD_BEGIN = 1,    /* name: the label, if any */
    PERFTAP_RECORD_SAMPLE = 2,   /* name: the thread's; value: the weight; frames; host, pid, tid, rank */
    PERFTAP_RECORD_INTERVAL = 3, /* name: a counter's; value: what one agent counted in duration_ns; host, pid, rank */
    PERFTAP_RECORD_COUNTER = 4,  /* name: a counter's; value: the total in duration_ns, unless there is a why */
    PERFTAP_RECORD_REGION = 5,   /* name; frames: the path; value: the calls; duration_ns: the wall time */
    PERFTAP_RECORD_WARNING = 6,  /* why: something that the window could not see */
    PERFTAP_RECORD_END = 7       /* name: the label by now; duration_ns; value: 1 if the window is complete */
};

/* It and its strings, which are UTF-8, last until the call returns. What a kind lacks is 0 or NULL. */
typedef struct perftap_record {
    uint32_t size; /* of this structure, as perftap has it */
    uint32_t kind;
    uint32_t window;
    uint32_t pid, tid;
    int32_t rank; /* -1 if there is none */
    uint64_t time_unix_ns; /* of the sample, or of the start of the interval or else the window */
    uint64_t duration_ns, value;
    const char *host, *name, *why;
    const char *const *frames; /* innermost first */
    size_t frame_count;
} perftap_record;

/* A plugin has all four. Each returns 0, or else an error, which ends the export. */
#pragma GCC visibility push(default)

/* `output` is what -o has named, and "-" by default. Once this has succeeded, finalize is called
 * even after an error. */
int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output);

/* Any kind of record may come by either of these. A batch is never empty. */
int perftap_plugin_write_records(const perftap_record *const *records, size_t count);
int perftap_plugin_write_record(const perftap_record *record);

int perftap_plugin_finalize(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
