/* Imitates AMD's controller and agent. It was written from a description of what they do.
 *
 *   amdsys send SEGMENT COMMAND PAUSE_MS   sends one command, and pauses between the system calls
 *   amdsys toggle SEGMENT COUNT GAP_MS     sends COUNT commands, alternating start and stop
 *   amdsys agent SEGMENT                   prints each command that it receives, until exit */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { START = 4, STOP = 5, EXIT = 6 };

static void send_command(const char *segment, int command, int pause_ms) {
    int fd = shm_open(segment, O_CREAT | O_RDWR, 0666);
    usleep(1000 * pause_ms);
    if (ftruncate(fd, 1024)) abort();
    usleep(1000 * pause_ms);
    int *word = mmap(NULL, 1024, PROT_WRITE, MAP_SHARED, fd, 0);
    usleep(1000 * pause_ms);
    *word = command;
    munmap(word, 1024);
    close(fd);
}

/* Like AMD's agent, this checks nothing. It dies of SIGBUS if a segment has no size yet, and loses the
 * command if the segment has no value yet. */
static void serve(const char *segment) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (int command = 0; command != EXIT;) {
        int fd = shm_open(segment, O_RDONLY, 0666);
        if (fd < 0) continue;
        int *word = mmap(NULL, 1024, PROT_READ, MAP_SHARED, fd, 0);
        printf("%d\n", command = *word);
        shm_unlink(segment);
        munmap(word, 1024);
        close(fd);
    }
}

int main(int count, char **arguments) {
    if (count == 3) serve(arguments[2]);
    else if (!strcmp(arguments[1], "send"))
        send_command(arguments[2], atoi(arguments[3]), atoi(arguments[4]));
    else
        for (int i = 0; i < atoi(arguments[3]); i++) {
            send_command(arguments[2], i % 2 ? STOP : START, 0);
            usleep(1000 * atoi(arguments[4]));
        }
}
