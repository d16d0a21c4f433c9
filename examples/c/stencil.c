/* A C program that starts its own agent, opens a window and marks regions. It simulates heat
 * spreading over a plate.
 *
 *     export PKG_CONFIG_PATH=$(perftap lib-path --include-dir)
 *     cc -O2 -g stencil.c $(pkg-config --cflags --libs perftap) -o stencil
 *     ./stencil && perftap report
 */
#include <perftap.h>
#include <stdio.h>

enum { SIDE = 1024, STEPS = 100 };
static double grid[SIDE][SIDE];

static void relax(void) {
    for (int y = 1; y < SIDE - 1; y++)
        for (int x = 1; x < SIDE - 1; x++)
            grid[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4;
}

static void heat_edge(void) {
    for (int x = 0; x < SIDE; x++) grid[0][x] = 100;
}

int main(void) {
    /* The job matters more than its measurement, so it continues even if perftap fails. */
    if (perftap_init(NULL) != 0 || perftap_start("heat") != 0) {
        fprintf(stderr, "not measured: %s\n", perftap_last_error());
    }
    for (int step = 0; step < STEPS; step++) {
        perftap_region_begin("step");
        heat_edge();
        perftap_region_begin("relax");
        relax();
        perftap_region_end();
        perftap_region_end();
    }
    perftap_stop();
    printf("%.1f degrees\n", grid[2][SIDE / 2]);
}
