/* Room for records. Small ones are packed into 1 MiB chunks; a large one has a chunk to itself. */
#pragma once
#include "guard.h"

#define CHUNK_SIZE (UINT64_C(1) << 20)
#define LARGEST_PACKED (UINT64_C(1) << 17)
#define LARGEST_RECORD (UINT64_C(1) << 36)
#define SPARE_ROOM (UINT64_C(4) << 20) /* data leaves this much of the file system to the locks */

typedef enum {
    PLACE_FLOWING = ARENA_FLOWING,
    PLACE_LASTING = ARENA_LASTING, /* away from flowing records, so as not to pin their chunks */
    PLACE_APART                    /* page-aligned, and the caller allocates its memory */
} Placement;

static inline Record *record_at(Segment *segment, uint64_t offset)
{
    return guard_data(segment, offset, sizeof(Record));
}

/* Under the guard. It is the first step of a change, since it may commit to make room; for
 * PLACE_LASTING it never does. 1 if a large record got memory that was kept warm. */
int heap_allocate(Segment *segment, uint64_t size, Placement placement, uint64_t *offset);
/* May commit, since memory cannot be given back and then undone: it is the last step of a change. */
void heap_free(Segment *segment, uint64_t offset);
/* Under the guard, and it commits. Gives back all the free memory that was kept. */
int heap_give_back(Segment *segment);
/* Not under the guard. Gives back what was kept for a stream of large items, if that is over by `now`. */
void heap_end_stream(Segment *segment, uint64_t now);

/* ENOSPC if `size` more bytes would eat into the spare room. */
int heap_check_room(int fd, uint64_t size);
void heap_punch(int fd, uint64_t offset, uint64_t size);
