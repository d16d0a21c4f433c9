/* Stand-ins for AMD's controller and agent, written from a description of what they do.
 *   amdsys send SEGMENT COMMAND PAUSE_MS   one command, with a pause between its steps
 *   amdsys toggle SEGMENT COUNT GAP_MS     starts and stops by turns
 *   amdsys agent SEGMENT                   prints each command that it takes, until exit */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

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

/* It checks nothing: a segment with no size yet kills it, and one with no value yet is lost. */
static void serve(const char *segment) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (int command = 0; command != 6;) {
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
    else if (!strcmp(arguments[1], "send")) send_command(arguments[2], atoi(arguments[3]), atoi(arguments[4]));
    else for (int i = 0; i < atoi(arguments[3]); i++) {
        send_command(arguments[2], 4 + i % 2, 0);
        usleep(1000 * atoi(arguments[4]));
    }
}
