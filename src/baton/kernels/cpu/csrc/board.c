// A claim is a weight and the time at which it lapses. Nobody locks or clears anything, so a worker
// that is idle, frozen or dead loses its cores in the same way: it stops renewing its claim.
//
// A share is rarely a whole number of cores, so workers take turns with the cores at the edges of
// their shares. The live claims divide a line of num_cores units by their weights. A comb with one
// tooth for each unit moves by one unit in every period, and a worker has as many cores as there
// are teeth in its stretch. All workers read the same clock, so the counts add up to num_cores.
// For example, weights of 3 and 1 on two cores give 1 + 1 cores for half a period, and then 2 + 0.

#include "board.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    LEASE_NS = 4 * 1000 * 1000,    // It outlasts the Python between two steps.
    PERIOD_NS = 16 * 1000 * 1000,  // Handing a core over takes about a hundredth of this.
};

struct Claim {
    _Alignas(128) _Atomic int64_t until_ns;
    _Atomic int weight;
};

bool board_open(Board *board, int fd, int num_workers, int own) {
    size_t num_bytes = num_workers * sizeof(Claim);
    if (ftruncate(fd, num_bytes)) return false;
    void *memory = mmap(NULL, num_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) return false;
    *board = (Board){memory, num_workers, own};
    return true;
}

void board_close(Board *board) {
    if (board->claims) munmap(board->claims, board->num_workers * sizeof(Claim));
    board->claims = NULL;
}

Grant board_claim(const Board *board, int num_cores, int weight, int64_t now_ns) {
    board->claims[board->own].weight = weight;
    board->claims[board->own].until_ns = now_ns + LEASE_NS;
    int64_t before = 0, total = weight;
    for (int i = 0; i < board->num_workers; i++) {
        if (i == board->own || board->claims[i].until_ns < now_ns) continue;
        int other = board->claims[i].weight;
        total += other;
        if (i < board->own) before += other;
    }
    // Positions on the line count in nanoseconds of the comb's travel.
    int64_t length = (int64_t)num_cores * PERIOD_NS, phase = now_ns % PERIOD_NS;
    int64_t start = length * before / total + phase;
    int64_t end = length * (before + weight) / total + phase;
    int64_t to_next_tooth = PERIOD_NS - end % PERIOD_NS;
    return (Grant){end / PERIOD_NS - start / PERIOD_NS,
                   to_next_tooth < LEASE_NS / 2 ? to_next_tooth : LEASE_NS / 2};
}
