// Moves a part of a sequence's recurrent state between its blocks and a thread's own memory.
//
// An item of work loads its part, takes it through the sequence's rows one by one, and saves it
// where the batch asks. So the result cannot depend on where a chunk ends or a snapshot is taken.

#pragma once

// One item's part of one sequence's state.
typedef struct {
    const States *states;
    float *own;
    int64_t first_byte, num_bytes;
    int64_t first_row, end_row, next_save;
} Part;

static void move_part(const Part *part, const int32_t *blocks, bool saving) {
    int64_t block_bytes = part->states->block_bytes;
    for (int64_t done = 0, count; done < part->num_bytes; done += count) {
        int64_t index = (part->first_byte + done) / block_bytes;
        int64_t offset = (part->first_byte + done) % block_bytes;
        char *pooled = part->states->pool + blocks[index] * block_bytes + offset;
        char *own = (char *)part->own + done;
        count = min(block_bytes - offset, part->num_bytes - done);
        memcpy(saving ? pooled : own, saving ? own : pooled, count);
    }
}

// Loads `count` floats, from the kernel's float number `first` on.
static Part load_part(const States *states, int64_t sequence, int64_t first, int64_t count,
                      float *own) {
    Part part = {states, own, states->offset + first * sizeof(float), count * sizeof(float),
                 states->row_starts[sequence], states->row_starts[sequence + 1]};
    while (part.next_save < states->num_saves && states->rows[part.next_save] < part.first_row)
        part.next_save++;
    if (states->lengths[sequence] == part.end_row - part.first_row)
        memset(own, 0, part.num_bytes);
    else
        move_part(&part, states->sources + sequence * states->table_width, false);
    return part;
}

INLINE bool is_saved_after(const Part *part, int64_t row) {
    return part->next_save < part->states->num_saves && part->states->rows[part->next_save] == row;
}

static void save_part(Part *part, int64_t row) {
    for (const States *states = part->states; is_saved_after(part, row); part->next_save++)
        move_part(part, states->targets + part->next_save * states->table_width, true);
}
