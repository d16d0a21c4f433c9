/* Registers an io_uring buffer, which the kernel counts against `ulimit -l` together with perf's rings.
 *
 *   io_uring KIB
 *
 * It exits with 0 if the kernel has taken a buffer of that size. */
#include <linux/io_uring.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count != 2) return 2;
    struct io_uring_params parameters = {0};
    struct iovec buffer = {.iov_len = atol(arguments[1]) * 1024};
    buffer.iov_base = mmap(NULL, buffer.iov_len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int ring = syscall(SYS_io_uring_setup, 8, &parameters);
    if (ring < 0 || syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1)) {
        perror(ring < 0 ? "io_uring_setup" : "io_uring_register");
        return 1;
    }
    /* Closing the ring would give the memory back only some time later. */
    return syscall(SYS_io_uring_register, ring, IORING_UNREGISTER_BUFFERS, NULL, 0) != 0;
}
