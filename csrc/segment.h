/* One process's attachment to a segment, and its proof of life there.
 *
 * Functions of the core return 0 or a count on success, and a negative errno. These are our own:
 *   EAGAIN     not now; try again or wait      EBUSY    somebody else has the guard, or the file open
 *   EUCLEAN    foreign or damaged bytes        EPROTO   another format version or word size
 *   EIDRM      a removed segment of this name is still in use
 *   EUSERS     no seat is left                 ESHUTDOWN  the queue is shut down
 */
#pragma once
#include "base.h"

#include <sys/types.h>

#define SHM_DIRECTORY "/dev/shm"
#define MAX_DATA_MAPS 32

/* A life is flags | serial << 22 | pid. It is never used twice, so a verdict of death stays true. */
#define LIFE_PID_BITS 22
#define LIFE_MASK ((UINT64_C(1) << 60) - 1)
#define LIFE_FRAGILE (UINT64_C(1) << 59) /* its lock may end before its process does */
#define LIFE_LENT (UINT64_C(1) << 58)    /* its lock may outlast its process */
#define LIFE_ORPHAN UINT64_C(1) /* nobody locks this one: a seat given to it is up for reaping */

/* Something that this process found out and has yet to log. */
typedef struct Notice {
    struct Notice *next;
    int what;
    uint32_t pid;
} Notice;

typedef struct {
    char *start;
    uint64_t size;
} DataMap;

typedef struct Segment {
    Header *header;
    Seat *seats;
    uint32_t *permits;
    uint32_t permit_count;
    uint64_t life; /* 0 until it is taken */
    uint64_t patrol_at;
    uint64_t won_at, entries_at_win; /* the end of the last wait, to tell how fast this process loops */
    uint32_t clock_reads;
    Notice *notices;
    Identity identity; /* a checked copy, which nobody else can change */

    int fd, tripwire_fd;
    dev_t device;
    ino_t inode, directory_inode;
    void *life_page;
    bool is_sole_user; /* under exclusive presence, which stands in for the guard */
    char file[MAX_FILE_NAME];
    struct Segment *next, *previous;

    /* Under the guard. */
    int lane;
    int trouble;   /* what has gone wrong in this section */
    Chunk scratch; /* stands in for what a bad offset names */
    uint64_t data_size; /* bytes from DATA_START on that are known to be mapped and in the file */
    int data_map_count;
    DataMap data_maps[MAX_DATA_MAPS]; /* outgrown maps stay, so that pointers into them stay good */
} Segment;

typedef struct {
    Identity identity;
    const char *name, *spec;
    mode_t mode;
    gid_t gid;
} Recipe;

/* mapping.c */
int segment_map(Segment *segment, const Identity *identity);
void segment_unmap(Segment *segment);
int segment_map_data(Segment *segment, uint64_t size);
int segment_descriptor(Segment *segment);
int segment_reopen(Segment *segment);
bool segment_is_file(const Segment *segment, int fd);
int file_open(const char *file);
int file_allocate(int fd, uint64_t offset, uint64_t size);
int file_lock(int fd, short type, uint64_t byte);

/* life.c */
static inline uint32_t life_pid(uint64_t life) { return life & ((1u << LIFE_PID_BITS) - 1); }
int life_take(Segment *segment);
uint64_t life_new(Segment *segment, uint64_t flags);
int life_lock(int fd, uint64_t life);
int life_pin(Segment *segment, uint64_t flags, uint64_t *pinned, void **pin);
void life_unpin(void *pin);
void life_end(Segment *segment);
void life_renew_in_child(Segment *segment);
bool life_has_ended(Segment *segment, uint64_t life, uint64_t pid_namespace);

/* lifetime.c */
#define PRESENCE_BYTE 0
void lifetime_start(void);
int segment_create(Segment *segment, const char *file, const Recipe *recipe);
int segment_join(Segment *segment, const char *file, int fd);
void segment_leave(Segment *segment);
int segment_token(Segment *segment, uint64_t life, uint64_t token_life);
void segments_leave_all(void);
void segments_leave_at_exit(void);
bool activity_begin(void);
void activity_end(void);

/* keep.c */
bool segment_is_worth_keeping(Segment *segment);
void segment_tidy(Segment *segment);
