#include "heap.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

/* Freed memory that is kept, since new pages cost several times the copy into them: always a little,
 * and while items flow, up to twice as much as they take. */
#define WARM_AT_REST (UINT64_C(4) << 20)
#define WARM_IN_FLOW (UINT64_C(128) << 20)
/* A stream of large items empties the queue between any two. If memory is wanted again this soon after
 * it was given back, and there is plenty, this much is kept until a patrol finds that the stream has ended. */
#define STREAM_GAP (100 * MILLISECOND)
#define WARM_IN_STREAM (UINT64_C(48) << 20)
/* A pool's tasks leave this much more for its replies, or no worker could finish and take one. */
#define REPLY_ROOM (UINT64_C(512) << 10)
#define FIRST_RECORD 64
#define LARGEST_EXTENT (UINT64_C(1) << 44)

/* Class 0 is packed. From class 1 on, a chunk holds one record, and sizes double. */
static uint64_t class_size(uint64_t size_class) { return CHUNK_SIZE << (size_class ? size_class - 1 : 0); }

static Chunk *chunk_at(Segment *segment, uint64_t offset)
{
    Chunk *chunk = guard_data(segment, offset, CHUNK_SIZE);
    if (LIKELY(offset % CHUNK_SIZE == 0 && chunk->size_class < CHUNK_CLASSES))
        return chunk;
    return guard_data(segment, 0, 0);
}

int heap_check_room(int fd, uint64_t size)
{
    struct statfs status;
    if (fstatfs(fd, &status))
        return -errno;
    bool unlimited = status.f_blocks == 0;
    return unlimited || (uint64_t)status.f_bavail * (uint64_t)status.f_bsize >= size + SPARE_ROOM ? 0 : -ENOSPC;
}

void heap_punch(int fd, uint64_t offset, uint64_t size)
{
    while (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size) && errno == EINTR)
        continue;
}

/* Gives memory back, the largest chunks' first. It commits, since that cannot be undone. */
static void cool(Segment *segment, uint64_t allowance)
{
    Store *store = &segment->header->store;
    for (int size_class = CHUNK_CLASSES; size_class--;)
        for (uint64_t offset; store->warm_bytes > allowance && !segment->trouble && (offset = store->warm[size_class]);) {
            Chunk *chunk = chunk_at(segment, offset);
            if (chunk->backed > store->warm_bytes || !chunk->backed)
                guard_data(segment, 0, 0);
            SET(store->warm[size_class], chunk->next_free);
            BUMP(store->warm_bytes, -chunk->backed);
            SET(chunk->backed, process.page_size);
            SET(chunk->next_free, store->cold[size_class]);
            SET(store->cold[size_class], offset);
            guard_commit(segment);
            POKE(store->cooled_at, clock_coarse());
            if (!segment->trouble)
                heap_punch(segment_descriptor(segment), offset + process.page_size,
                           class_size((uint64_t)size_class) - process.page_size);
        }
}

/* A kill between a commit and its punch leaves memory that nothing accounts for. */
static void sweep(Segment *segment, int fd)
{
    Store *store = &segment->header->store;
    uint64_t most = store->extent / CHUNK_SIZE;
    for (uint64_t size_class = 0; size_class < CHUNK_CLASSES; size_class++)
        for (uint64_t offset = store->cold[size_class]; offset && most; most--) {
            uint64_t next = chunk_at(segment, offset)->next_free;
            if (segment->trouble)
                return;
            heap_punch(fd, offset + process.page_size, class_size(size_class) - process.page_size);
            offset = next;
        }
    heap_punch(fd, DATA_START + store->extent, LARGEST_EXTENT);
}

int heap_give_back(Segment *segment)
{
    int fd = segment_descriptor(segment);
    if (fd < 0)
        return fd;
    cool(segment, 0);
    sweep(segment, fd);
    return 0;
}

static int make_room(Segment *segment, uint64_t size)
{
    int fd = segment_descriptor(segment);
    size += segment->identity.kind == KIND_POOL ? REPLY_ROOM : 0;
    if (fd < 0 || !heap_check_room(fd, size))
        return LESSER(fd, 0);
    heap_give_back(segment);
    return heap_check_room(fd, size);
}

/* Lasting records are errors and failed items: few, and needed most when room has run out. */
static int back(Segment *segment, uint64_t offset, uint64_t size, Placement placement)
{
    int result = placement == PLACE_LASTING ? 0 : make_room(segment, size);
    return result ? result : file_allocate(segment_descriptor(segment), offset, size);
}

static int extend(Segment *segment, uint64_t size_class, Placement placement, uint64_t *offset)
{
    Store *store = &segment->header->store;
    struct stat status;
    uint64_t end = DATA_START + store->extent + class_size(size_class);
    int fd = segment_descriptor(segment), result;
    *offset = DATA_START + store->extent;
    if (fd < 0)
        return fd;
    if (store->extent > LARGEST_EXTENT || store->extent % CHUNK_SIZE)
        return -EUCLEAN;
    if (fstat(fd, &status) || ((uint64_t)status.st_size < end && ftruncate(fd, (off_t)end)))
        return -errno;
    if ((result = back(segment, *offset, process.page_size, placement)))
        return result;
    STEP("heap.extended");
    BUMP(store->extent, class_size(size_class));
    *(Chunk *)guard_data(segment, *offset, CHUNK_SIZE) = (Chunk){.size_class = size_class, .backed = process.page_size};
    return 0;
}

static int take_chunk(Segment *segment, uint64_t size_class, Placement placement, uint64_t *offset)
{
    Store *store = &segment->header->store;
    uint64_t *list = store->warm[size_class] ? &store->warm[size_class] : &store->cold[size_class];
    if (!(*offset = *list))
        return extend(segment, size_class, placement, offset);
    Chunk *chunk = chunk_at(segment, *offset);
    if (list == &store->warm[size_class])
        BUMP(store->warm_bytes, -chunk->backed);
    SET(*list, chunk->next_free);
    return 0;
}

static void notice_stream(Segment *segment)
{
    Store *store = &segment->header->store;
    uint64_t now = clock_coarse();
    bool streams = now < store->warm_until || now - store->cooled_at < STREAM_GAP;
    if (streams && !heap_check_room(segment_descriptor(segment), 8 * WARM_IN_STREAM))
        POKE(store->warm_until, now + STREAM_GAP);
}

static uint64_t allowance(const Store *store, bool streams)
{
    uint64_t in_flow = WARM_AT_REST + LESSER(2 * (store->bytes + store->staged_bytes), WARM_IN_FLOW);
    return streams ? GREATER(in_flow, WARM_IN_STREAM) : in_flow;
}

static int allocate_apart(Segment *segment, uint64_t size, Placement placement, uint64_t *offset)
{
    uint64_t size_class = 1, start, needed = process.page_size + size;
    while (class_size(size_class) < needed)
        size_class++;
    int result = placement == PLACE_LASTING ? 0 : make_room(segment, size);
    if (result || (result = take_chunk(segment, size_class, placement, &start)))
        return result;
    Chunk *chunk = chunk_at(segment, start);
    if (placement == PLACE_FLOWING)
        notice_stream(segment);
    bool is_warm = chunk->backed >= needed;
    SET(chunk->backed, GREATER(chunk->backed, needed)); /* here only an upper bound */
    SET(chunk->live, 1);
    BUMP(segment->header->store.busy_chunks, 1);
    *offset = start + process.page_size - sizeof(Record);
    return is_warm;
}

static void shelve(Segment *segment, uint64_t offset, Chunk *chunk)
{
    Store *store = &segment->header->store;
    SET(chunk->next_free, store->warm[chunk->size_class]);
    SET(store->warm[chunk->size_class], offset);
    BUMP(store->warm_bytes, chunk->backed);
    BUMP(store->busy_chunks, -1);
    cool(segment, allowance(store, store->warm_until));
}

int heap_allocate(Segment *segment, uint64_t size, Placement placement, uint64_t *offset)
{
    if (size > LARGEST_RECORD)
        return -EFBIG;
    if (placement == PLACE_APART || size > LARGEST_PACKED)
        return allocate_apart(segment, size, placement, offset);
    Store *store = &segment->header->store;
    uint64_t needed = ROUND_UP(sizeof(Record) + size, 8), start = store->arena[placement];
    Chunk *chunk = start ? chunk_at(segment, start) : NULL;
    int result;
    if (UNLIKELY(!chunk || (chunk->live && chunk->used > CHUNK_SIZE - needed))) {
        if ((result = take_chunk(segment, 0, placement, &start)))
            return result;
        BUMP(store->busy_chunks, chunk != NULL);
        SET(store->arena[placement], start);
        chunk = chunk_at(segment, start);
    }
    uint64_t used = chunk->live ? chunk->used : FIRST_RECORD;
    if (UNLIKELY(used + needed > chunk->backed)) {
        uint64_t backed = ROUND_UP(LESSER(2 * (used + needed), CHUNK_SIZE), process.page_size);
        if ((result = back(segment, start + chunk->backed, backed - chunk->backed, placement)))
            return result;
        SET(chunk->backed, backed);
    }
    SET(chunk->used, used + needed);
    BUMP(chunk->live, 1);
    *offset = start + used;
    return 0;
}

/* Even a cold chunk keeps its first page. When nothing at all is stored, those go too. */
static void start_over_if_empty(Segment *segment)
{
    Store *store = &segment->header->store;
    if (store->busy_chunks || store->warm_until || store->extent <= 4 * WARM_AT_REST)
        return;
    for (int arena = 0; arena < ARENA_COUNT; arena++)
        if (store->arena[arena] && chunk_at(segment, store->arena[arena])->live)
            return;
    uint64_t extent = store->extent;
    for (int size_class = 0; size_class < CHUNK_CLASSES; size_class++) {
        guard_commit(segment);
        SET(store->warm[size_class], 0);
        SET(store->cold[size_class], 0);
    }
    for (int arena = 0; arena < ARENA_COUNT; arena++)
        SET(store->arena[arena], 0);
    SET(store->warm_bytes, 0);
    SET(store->extent, 0);
    guard_commit(segment);
    STEP("heap.emptied");
    if (!segment->trouble)
        heap_punch(segment_descriptor(segment), DATA_START, extent);
}

void heap_free(Segment *segment, uint64_t offset)
{
    Store *store = &segment->header->store;
    uint64_t start = offset - offset % CHUNK_SIZE;
    Chunk *chunk = chunk_at(segment, start);
    BUMP(chunk->live, -1);
    if (chunk->live)
        return;
    if (start != store->arena[ARENA_FLOWING] && start != store->arena[ARENA_LASTING])
        shelve(segment, start, chunk);
    start_over_if_empty(segment);
}

void heap_end_stream(Segment *segment, uint64_t now)
{
    Store *store = &segment->header->store;
    if (!PEEK(store->warm_until) || now < PEEK(store->warm_until) || guard_enter(segment))
        return;
    cool(segment, allowance(store, false));
    POKE(store->warm_until, 0); /* only now, so that a kill leaves the job to the next patrol */
    start_over_if_empty(segment);
    guard_leave(segment, 0);
}
