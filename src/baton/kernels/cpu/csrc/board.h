// Divides a machine's cores among the worker processes that have work at this moment.

#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Claim Claim;

// One worker's view of the memory that all of them share.
typedef struct {
    Claim *claims;  // one for each worker; NULL if this one has its cores to itself
    int num_workers, own;
} Board;

typedef struct {
    int num_cores;
    int64_t wait_ns;  // With no core: how long to sleep before claiming again.
} Grant;

// Maps the file that the workers share. Returns false and sets errno on failure.
bool board_open(Board *board, int fd, int num_workers, int own);
void board_close(Board *board);

// Says that this worker has work, and returns its part of `num_cores`. Call it again every
// millisecond or sooner for as long as the work lasts. `weight` must be positive.
Grant board_claim(const Board *board, int num_cores, int weight, int64_t now_ns);
