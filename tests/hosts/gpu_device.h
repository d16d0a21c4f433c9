/* What gpu_job.c needs of a runtime. Each of gpu_opencl.c, gpu_cuda.c and gpu_rocm.c provides it. */
#include <stddef.h>
#include <stdint.h>

/* LONG does three times the work of SHORT, EMPTY does none, and GATED runs until it is released. */
enum kernel { SHORT, LONG, EMPTY, GATED, COLLECTIVE, KERNELS };

static const char *const kernel_names[KERNELS] = {"short_kernel", "long_kernel", "empty_kernel", "gated_kernel",
                                                  "ncclDevKernel_AllReduce"};

void device_open(void);
void device_launch(enum kernel kernel);
void device_synchronize(void);
/* Copies that many bytes to the device, then half of them within it, and a quarter of them back. */
void device_copy(size_t bytes);
/* Returns once GATED is running. */
void device_wait_at_gate(void);
void device_open_gate(void);
/* The runtime's own time for the kernel's calls since this was last asked. */
uint64_t device_time_ns(enum kernel kernel);
/* A sum of everything that the kernels have computed. */
uint64_t device_checksum(void);
