/* Runs the kernels of gpu_job.c with OpenCL. With UNPROFILED set, the job asks for no events and no times. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include "gpu_device.h"

#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (printf("line %d of gpu_opencl.c\n", __LINE__), exit(1)))

enum { BUFFER_BYTES = 16 << 20, MAX_EVENTS = 64 };

static const char *source =
    "void work(global uint *sum, int units) {"
    "    uint x = *sum;"
    "    for (int i = 0; i < units * 1000000; i++) x = (x ^ x >> 7) * 1664525 + i;"
    "    *sum = x;"
    "}"
    "kernel void short_kernel(global uint *sum) { work(sum, 1); }"
    "kernel void long_kernel(global uint *sum) { work(sum, 3); }"
    "kernel void empty_kernel(global uint *sum) {}"
    "kernel void gated_kernel(volatile global uint *gate) { gate[1] = 1; while (!gate[0]) {} }"
    "kernel void ncclDevKernel_AllReduce(global uint *sum) { work(sum, 2); }";

static cl_command_queue queue;
static cl_kernel kernels[KERNELS];
static cl_mem sum, first, second;
static char *host_memory;
/* A CPU device shares this memory with the host. */
static volatile cl_uint gate[1024] __attribute__((aligned(4096)));
static int is_profiled, event_count;
static cl_event events[MAX_EVENTS];
static enum kernel event_kernels[MAX_EVENTS];
static uint64_t times_ns[KERNELS];

void device_open(void) {
    cl_platform_id platform;
    cl_device_id device;
    cl_uint seed = 1;
    MUST(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    is_profiled = !getenv("UNPROFILED");
    queue = is_profiled ? clCreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, NULL)
                        : clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_command_queue_properties properties;
    MUST(!clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL));
    MUST(properties == (is_profiled ? CL_QUEUE_PROFILING_ENABLE : 0));

    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    MUST(!clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    sum = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof seed, &seed, NULL);
    first = clCreateBuffer(context, CL_MEM_READ_WRITE, BUFFER_BYTES, NULL, NULL);
    second = clCreateBuffer(context, CL_MEM_READ_WRITE, BUFFER_BYTES, NULL, NULL);
    cl_mem gate_buffer = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, sizeof gate, (void *)gate, NULL);
    host_memory = calloc(1, BUFFER_BYTES);
    /* PoCL compiles a kernel at its first launch. */
    gate[0] = 1;
    for (enum kernel kernel = 0; kernel < KERNELS; kernel++) {
        kernels[kernel] = clCreateKernel(program, kernel_names[kernel], NULL);
        MUST(!clSetKernelArg(kernels[kernel], 0, sizeof sum, kernel == GATED ? &gate_buffer : &sum));
        if (!getenv("COLD")) device_launch(kernel);
    }
    device_synchronize();
    gate[0] = gate[1] = 0;
    times_ns[SHORT] = times_ns[LONG] = 0;
}

void device_launch(enum kernel kernel) {
    size_t size = 1;
    cl_event *event = NULL;
    if (is_profiled && kernel <= LONG) {
        MUST(event_count < MAX_EVENTS);
        event_kernels[event_count] = kernel;
        event = &events[event_count++];
    }
    MUST(!clEnqueueNDRangeKernel(queue, kernels[kernel], 1, NULL, &size, &size, 0, NULL, event));
}

void device_synchronize(void) {
    MUST(!clFinish(queue));
    while (event_count > 0) {
        cl_ulong start, end;
        cl_event event = events[--event_count];
        MUST(!clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL));
        MUST(!clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL));
        times_ns[event_kernels[event_count]] += end - start;
        MUST(!clReleaseEvent(event));
    }
}

void device_copy(size_t bytes) {
    MUST(!clEnqueueWriteBuffer(queue, first, CL_TRUE, 0, bytes, host_memory, 0, NULL, NULL));
    MUST(!clEnqueueCopyBuffer(queue, first, second, 0, 0, bytes / 2, 0, NULL, NULL));
    MUST(!clEnqueueReadBuffer(queue, second, CL_TRUE, 0, bytes / 4, host_memory, 0, NULL, NULL));
}

void device_wait_at_gate(void) {
    MUST(!clFlush(queue));
    while (!gate[1])
        usleep(1000);
}

void device_open_gate(void) {
    gate[0] = 1;
    MUST(!clFinish(queue));
    gate[0] = gate[1] = 0;
}

uint64_t device_time_ns(enum kernel kernel) {
    uint64_t time_ns = times_ns[kernel];
    times_ns[kernel] = 0;
    return time_ns;
}

uint64_t device_checksum(void) {
    cl_uint value;
    MUST(!clEnqueueReadBuffer(queue, sum, CL_TRUE, 0, sizeof value, &value, 0, NULL, NULL));
    return value;
}
