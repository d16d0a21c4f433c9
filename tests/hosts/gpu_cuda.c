/* A stand-in for both CUDA's driver and CUPTI, compiled with NVIDIA's headers. The real CUPTI, whose path is REAL_CUPTI,
 * gives the version and the functions' names, and steps through the buffers. */
#define _GNU_SOURCE
#include "gpu_simulated.h"

#include <cupti.h>
#include <dlfcn.h>

#if CUDA_VERSION >= 13000
typedef CUpti_ActivityKernel10 KernelRecord;
typedef CUpti_ActivityMemcpy6 CopyRecord;
#elif CUDA_VERSION >= 12000
typedef CUpti_ActivityKernel9 KernelRecord;
typedef CUpti_ActivityMemcpy6 CopyRecord;
#else
typedef CUpti_ActivityKernel8 KernelRecord;
typedef CUpti_ActivityMemcpy5 CopyRecord;
#endif

#define REAL(function) ((__typeof__(function) *)dlsym(real_cupti(), #function))
#define RUNTIME(name) CUPTI_RUNTIME_TRACE_CBID_##name

enum { MAX_BUFFERS = 4096, MAX_FUNCTIONS = 2048 };

struct buffer {
    uint8_t *start;
    size_t size, used;
    int unfinished;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer buffers[MAX_BUFFERS], *current;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc return_buffer;
static _Atomic CUpti_CallbackFunc subscriber;
static _Atomic char has_callback[MAX_FUNCTIONS], has_record[MAX_FUNCTIONS], is_enabled[CUPTI_ACTIVITY_KIND_COUNT];
static _Atomic int was_refused, is_torn_down;
static uint64_t realtime_offset_ns;

static void *real_cupti(void) {
    static void *_Atomic library;
    if (!library) library = dlopen(REAL_CUPTI, RTLD_LAZY);
    RULE(library);
    return library;
}

static CUptiResult use_cupti(void) {
    use_driver();
    RULE(!was_refused && !is_torn_down);
    return CUPTI_SUCCESS;
}

static void tear_down(void) { is_torn_down = 1; }

/* CUPTI's exit handlers free its state, and a call after them crashes. It registers some as it is loaded, and others
 * as it is first used in each way. */
static void register_teardown(int *is_registered) {
    if (!*is_registered) atexit(tear_down);
    *is_registered = 1;
}

/* Another profiler may have registered a clock that counts cycles. */
static uint64_t stamp(uint64_t ns) { return has_fault("clock") ? ns / 2 * 5 + 12345 : ns + realtime_offset_ns; }

/* The caller holds the lock. */
static void *reserve(size_t size) {
    if (!current || current->used + size > current->size) {
        size_t max_records;
        for (current = buffers; current->start; current++)
            RULE(current + 1 < buffers + MAX_BUFFERS);
        *current = (struct buffer){0};
        request_buffer(&current->start, &current->size, &max_records);
        RULE(current->start && (uintptr_t)current->start % 8 == 0 && current->size >= size);
    }
    current->used += size;
    return memset(current->start + current->used - size, 0, size);
}

static void complete(const struct work *work) {
    pthread_mutex_lock(&lock);
    /* A forced flush may have taken the record's buffer away. */
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        if (!buffer->unfinished || (size_t)((uint8_t *)work->record - buffer->start) >= buffer->used) continue;
        KernelRecord *kernel = work->record;
        CopyRecord *copy = work->record;
        if ((work->direction ? copy->correlationId : kernel->correlationId) != work->correlation) continue;
        if (work->direction) {
            copy->start = stamp(work->start_ns), copy->end = stamp(work->end_ns);
        } else {
            kernel->start = stamp(work->start_ns), kernel->end = stamp(work->end_ns);
        }
        buffer->unfinished--;
        break;
    }
    pthread_mutex_unlock(&lock);
}

static void add_record(struct work *work) {
    static const uint8_t copy_kinds[] = {0, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD,
                                         CUPTI_ACTIVITY_MEMCPY_KIND_DTOH};
    static const char *const symbols[KERNELS] = {"short_kernel", "_Z11long_kernelPj", "empty_kernel", "gated_kernel",
                                                 "ncclDevKernel_AllReduce"};
    CUpti_ActivityKind kind = work->direction ? CUPTI_ACTIVITY_KIND_MEMCPY : CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    work->is_traced = is_enabled[kind] && !has_fault("silent");
    if (!work->is_traced) return;
    pthread_mutex_lock(&lock);
    work->record = reserve(work->direction ? sizeof(CopyRecord) : sizeof(KernelRecord));
    if (work->direction) {
        uint8_t host = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE, device = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
        *(CopyRecord *)work->record = (CopyRecord){
            .kind = kind, .copyKind = copy_kinds[work->direction], .bytes = work->bytes, .streamId = 7,
            .srcKind = work->direction == TO_DEVICE ? host : device, .contextId = 1,
            .dstKind = work->direction == TO_HOST ? host : device, .correlationId = work->correlation};
    } else {
        *(KernelRecord *)work->record = (KernelRecord){
            .kind = kind, .name = symbols[work->kernel], .streamId = 7, .contextId = 1,
            .correlationId = work->correlation};
    }
    current->unfinished++;
    pthread_mutex_unlock(&lock);
}

/* Makes one call of the runtime, which launches `work` unless that is null. */
static void call(CUpti_CallbackId function, struct work *work, int waits) {
    cudaError_t status = cudaSuccess;
    CUpti_CallbackFunc callback = has_callback[function] ? subscriber : NULL;
    CUpti_CallbackData data = {.callbackSite = CUPTI_API_ENTER, .functionReturnValue = &status,
                               .correlationId = ++last_correlation,
                               .symbolName = work && !work->direction ? kernel_names[work->kernel] : NULL};
    if (callback) callback(NULL, CUPTI_CB_DOMAIN_RUNTIME_API, function, &data);
    uint64_t start_ns = read_ns(CLOCK_MONOTONIC);
    if (work) {
        work->correlation = data.correlationId;
        add_record(work);
        submit(*work);
    }
    if (waits) wait_for_queue();
    if (has_record[function] || is_enabled[CUPTI_ACTIVITY_KIND_RUNTIME]) {
        pthread_mutex_lock(&lock);
        *(CUpti_ActivityAPI *)reserve(sizeof(CUpti_ActivityAPI)) = (CUpti_ActivityAPI){
            .kind = CUPTI_ACTIVITY_KIND_RUNTIME, .cbid = function, .correlationId = data.correlationId,
            .start = stamp(start_ns), .end = stamp(read_ns(CLOCK_MONOTONIC))};
        pthread_mutex_unlock(&lock);
    }
    data.callbackSite = CUPTI_API_EXIT;
    if (callback && subscriber) callback(NULL, CUPTI_CB_DOMAIN_RUNTIME_API, function, &data);
}

void device_open(void) {
    realtime_offset_ns = read_ns(CLOCK_REALTIME) - read_ns(CLOCK_MONOTONIC);
    open_driver();
    if (getenv("CUDA_INJECTION64_PATH")) {
        int (*initialize)(void) = dlsym(dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_NOW), "InitializeInjection");
        RULE(initialize && initialize());
    }
}

void device_launch(enum kernel kernel) { call(RUNTIME(cudaLaunchKernel_v7000), &(struct work){.kernel = kernel}, 0); }

void device_synchronize(void) { call(RUNTIME(cudaDeviceSynchronize_v3020), NULL, 1); }

void device_copy(size_t bytes) {
    static int has_copied;
    register_teardown(&has_copied);
    for (enum direction direction = TO_DEVICE; direction <= TO_HOST; direction++, bytes /= 2)
        call(RUNTIME(cudaMemcpy_v3020), &(struct work){.direction = direction, .bytes = bytes}, 1);
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    use_driver();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    use_driver();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice) {
    snprintf(name, size, "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice) {
    snprintf(id, size, "0000:3B:00.0");
    return CUDA_SUCCESS;
}

/* Each rank of a job has a device of its own. */
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice) {
    snprintf(uuid->bytes, sizeof uuid->bytes, "device %s", getenv("PMI_RANK") ?: "0");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *, int *is_active) {
    *is_active = 1;
    return CUDA_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    static int is_loaded;
    register_teardown(&is_loaded);
    return has_fault("version") ? (*version = 140000, CUPTI_SUCCESS) : REAL(cuptiGetVersion)(version);
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    return REAL(cuptiGetResultString)(result, text);
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    return REAL(cuptiGetCallbackName)(domain, id, name);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    return REAL(cuptiActivityGetNextRecord)(buffer, used, record);
}

CUptiResult cuptiGetTimestamp(uint64_t *time) {
    *time = read_ns(CLOCK_REALTIME);
    return use_cupti();
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *) {
    use_driver();
    RULE(!subscriber);
    was_refused = has_fault("subscriber");
    if (was_refused) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    *handle = (CUpti_SubscriberHandle)&subscriber;
    subscriber = callback;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    RULE(handle == (CUpti_SubscriberHandle)&subscriber && subscriber);
    for (int i = 0; i < CUPTI_ACTIVITY_KIND_COUNT; i++)
        RULE(!is_enabled[i]);
    for (int i = 0; i < MAX_FUNCTIONS; i++) {
        RULE(!has_record[i]);
        has_callback[i] = 0;
    }
    subscriber = NULL;
    return use_cupti();
}

CUptiResult cuptiEnableCallback(uint32_t is_on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
    if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) has_callback[id] = is_on;
    return use_cupti();
}

#if CUDA_VERSION >= 12050
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return use_cupti(); }

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t is_on) {
    has_record[id] = is_on;
    return use_cupti();
}
#endif

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc completion) {
    request_buffer = request;
    return_buffer = completion;
    return use_cupti();
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    static int is_used;
    register_teardown(&is_used);
    /* That kind would run the kernels one at a time. */
    RULE(kind != CUPTI_ACTIVITY_KIND_KERNEL && request_buffer);
    is_enabled[kind] = 1;
    return use_cupti();
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    is_enabled[kind] = 0;
    return use_cupti();
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t *count) {
    *count = has_fault("dropped");
    return use_cupti();
}

static void *return_late(void *data) {
    struct buffer *buffer = data;
    usleep(80000);
    return_buffer(NULL, 0, buffer->start, buffer->size, buffer->used);
    free(buffer);
    return NULL;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    while (has_fault("hang") && access("resume", F_OK))
        usleep(10000);
    if (has_fault("foreign")) {
        static KernelRecord record = {.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = "foreign_kernel"};
        record.start = record.end = stamp(read_ns(CLOCK_MONOTONIC));
        return_buffer(NULL, 0, (uint8_t *)&record, sizeof record, sizeof record);
    }
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        pthread_mutex_lock(&lock);
        struct buffer full = *buffer;
        int is_ready = full.start && (!full.unfinished || flags == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
        if (is_ready) *buffer = (struct buffer){0};
        if (is_ready && buffer == current) current = NULL;
        pthread_mutex_unlock(&lock);
        pthread_t thread;
        if (is_ready && has_fault("late")) {
            RULE(!pthread_create(&thread, NULL, return_late, memcpy(malloc(sizeof full), &full, sizeof full)));
            pthread_detach(thread);
        } else if (is_ready) {
            return_buffer(NULL, 0, full.start, full.size, full.used);
        }
    }
    return use_cupti();
}
