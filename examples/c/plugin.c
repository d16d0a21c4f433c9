/* An output plugin that writes a line for each window, with its samples and its counters.
 *
 *     cc -shared -fPIC -I "$(perftap lib-path --include-dir)" plugin.c -o plugin.so
 *     perftap export DIR --plugin plugin.so --follow
 */
#include <inttypes.h>
#include <perftap_plugin.h>
#include <stdio.h>
#include <string.h>

static FILE *out;
static uint64_t samples;

int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output) {
    (void)minor;
    if (major != PERFTAP_PLUGIN_VERSION_MAJOR) return PERFTAP_PLUGIN_WRONG_VERSION;
    out = strcmp(output, "-") ? fopen(output, "w") : stdout;
    return !out;
}

int perftap_plugin_write_record(const perftap_record *record) {
    switch (record->kind) {
    case PERFTAP_RECORD_BEGIN:
        samples = 0;
        fprintf(out, "window=%" PRIu32, record->window);
        break;
    case PERFTAP_RECORD_SAMPLE:
        samples++;
        break;
    case PERFTAP_RECORD_COUNTER:
        if (!record->why) fprintf(out, " %s=%" PRIu64, record->name, record->value);
        break;
    case PERFTAP_RECORD_END:
        if (samples) fprintf(out, " samples=%" PRIu64, samples);
        fputc('\n', out);
        return fflush(out) != 0;
    }
    return 0;
}

int perftap_plugin_write_records(const perftap_record *const *records, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (perftap_plugin_write_record(records[i])) return 1;
    return 0;
}

int perftap_plugin_finalize(void) { return (out == stdout ? fflush(out) : fclose(out)) != 0; }
