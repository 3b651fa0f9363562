/* Every byte that processes share: who writes it, what orders it, how it may be stale.
 *
 * cffi reads this file too, so it holds only enums and plain structs. Mutable fields are reached
 * through the macros of base.h. Any change here needs a new FORMAT_VERSION.
 *
 *   0            Header
 *   sizeof       the spec (Header.spec_size bytes), then a semaphore's permit words
 *   next 64      MAX_SEATS Seats, of which Header.seats_backed have memory
 *   DATA_START   the chunks of the record store
 */

enum {
    FORMAT_VERSION = 1,
    MAX_NAME = 1024,
    MAX_FILE_NAME = 64, /* with its NUL */
    MAX_SPEC = 262144,
    MAX_GROUPS = 1000000,
    MAX_PERMITS = 4096,
    MAX_SEATS = 16384,
    DATA_START = 4194304,
    GUARD_LANES = 4,
    UNDO_DEPTH = 40,
    CHUNK_CLASSES = 19,
    WORD_COUNT = 8
};

enum {
    KIND_LOCK = 1, KIND_RLOCK, KIND_RWLOCK, KIND_GROUP_LOCK, KIND_SEMAPHORE, KIND_CRITICAL_SECTION,
    KIND_CONDITION, KIND_EVENT, KIND_BARRIER, KIND_QUEUE, KIND_BUFFER, KIND_JOURNAL,
    KIND_COORDINATOR, KIND_QUEUE_RUNNER, KIND_EXECUTOR, KIND_POOL, KIND_END
};

/* What a seat holds or waits for. Lines below LINE_WATCH are served in turn, the rest all at once. */
enum {
    LINE_GATE,      /* the object's lock */
    LINE_SIDE_GATE, /* a second lock, such as the one among a buffer's writers */
    LINE_GET,
    LINE_PUT,
    LINE_WATCH,     /* a word, a barrier or a queue's join */
    LINE_CONDITION,
    LINE_COUNT,
    LINE_ERRAND = LINE_COUNT, /* held only: the seat has a record in hand */
    LINE_PARTY                /* held only: the seat has arrived at a barrier */
};

/* Seat.state = group << 8 | line << 4 | STATE_MARKS | phase
 *
 *   IDLE     holds nothing
 *   TRYING   may be about to enter; a rival may put it back to IDLE (not on a semaphore)
 *   IN       holds; only its owner or, after its death, the reaper changes it
 */
enum {
    PHASE_IDLE = 0, PHASE_TRYING = 1, PHASE_IN = 2, PHASE_MASK = 3,
    STATE_MARKS = 4, /* a death while IN leaves the abandoned mark */
    STATE_LOOSE = 8, /* IN: an errand that anyone may settle. IDLE: settled, for its process to claim again */
    STATE_LINE_SHIFT = 4, STATE_GROUP_SHIFT = 8,
    GROUP_ALONE = 0xFFFFFF, /* conflicts with every other seat */
    GROUP_PERMIT = 0xFFFFFE /* conflicts with nobody, but needs a permit */
};

/* On LINE_ERRAND the group says what settling the seat does with its record. */
enum {
    ERRAND_STAGING, /* free it, and the chain behind it */
    ERRAND_PINNING, /* drop one reference */
    ERRAND_TAKING,  /* count a failure; deliver it again or set it aside */
    ERRAND_UNTAKEN, /* deliver it again */
    ERRAND_GOTTEN,  /* free it; the seat owes a task_done */
    ERRAND_DONE     /* free it; it is finished */
};

/* Seat.ticket = number << 2 | status
 *
 *   WAITING  in line
 *   CALLED   invited in with its group, or notified
 *   SPENT    a condition's waiter that needs no notice and owes none
 *   WOKEN    a condition's waiter that has its notice and is retaking the lock
 */
enum { TICKET_WAITING, TICKET_CALLED, TICKET_SPENT, TICKET_WOKEN, TICKET_STATUS = 3 };

enum { BELL_AWAKE, BELL_ASLEEP, BELL_RUNG };

/* Seat.flags, for diagnostics alone. */
enum {
    FLAG_OWNED = 1,    /* nobody but the holder can release this hold */
    FLAG_MAY_END = 2,  /* the wait has a timeout, or its owner is free to do other things */
    FLAG_ASYNC = 4,    /* the wait leaves its thread running */
    FLAG_BARGES = 8
};

typedef struct {
    /* Claimed by compare-and-swap from 0; cleared by the owner or the reaper, last of all. */
    uint64_t life;
    uint32_t state;
    /* The owner writes these before the store to state or ticket that makes them matter. */
    uint32_t depth;
    uint64_t since;
    uint64_t entries; /* never reset, so the sum over all seats counts acquisitions */
    uint64_t task;
    uint32_t thread;
    uint32_t flags;
    uint32_t permit;
    uint32_t pid;
    uint64_t pid_namespace; /* 0 before the life is cleared, so never a former owner's */

    /* The owner sets and clears the ticket; others change its status by compare-and-swap. */
    uint64_t ticket;
    /* Past this time others ignore the waiter. Ringing brings it forward. Only order rests on it. */
    uint64_t absent_at;
    uint64_t doorbell; /* the socket of a waiting event loop, or 0 for the futex */
    /* An errand's record (under the guard), a party's generation, or a notice's last ticket. */
    uint64_t record;
    uint64_t owed;      /* task_done calls; under the guard */
    uint64_t broken_in; /* the latest barrier generation that was reset with this party in it */
    uint32_t want;      /* as state, with no phase */
    uint32_t bell;      /* the futex word */
    uint64_t grace;

    /* The file that the holder last waited long for. Stale unless it is found waiting there. */
    char awaits[MAX_FILE_NAME];
} Seat;

/* Gate.word = epoch << 25 | GATE_CLOSED | party, where a party is a group or GATE_SEAT | index.
 *
 *   open     members of the party may enter
 *   closed   nobody may; anyone may open it for their own party once no rival is inside
 */
enum { GATE_SEAT = 0x800000, GATE_PARTY = 0xFFFFFF, GATE_CLOSED = 0x1000000, GATE_EPOCH = 0x2000000 };

/* A permit word is its holder's seat index + 1, or 0, with ABANDONED if its last owner died.
 * Seat.permit is the permit's index with that same bit, and SPOILED to have it set on release. */
enum { PERMIT_INDEX = 0xFFFF, PERMIT_SPOILED = 0x20000000, PERMIT_ABANDONED = 0x40000000 };

/* All but `word` are hints that any waiter rewrites from the seats at each look. */
typedef struct {
    uint64_t word;
    uint64_t closes_at; /* from then on newcomers queue; 0 when nobody waits */
    uint64_t turn_at;   /* the last hand-over */
    uint64_t first;     /* the ticket that has been told that it is first */
    uint32_t listener;  /* seat index + 1 to ring at the next change */
    uint32_t unused[7];
} Line;

typedef struct {
    uint64_t life;
    uint64_t since;
    uint32_t seat;
    uint32_t pid;
    uint32_t group;
    uint32_t unused;
} Death;

typedef struct {
    uint64_t deaths;   /* the reaper fills last[(deaths + 1) % 2], then counts */
    uint64_t repaired; /* only rises; the mark stands while it is below deaths */
    Death last[2];
    uint64_t unused[6];
} Mark;

typedef struct {
    uint64_t key; /* a PID namespace and a libc; stored after the mutex is made */
    uint64_t mutex[7];
} Lane;

typedef struct {
    uint64_t offset;
    uint64_t value;
} Undo;

typedef struct {
    Lane lanes[GUARD_LANES];
    uint64_t owner;      /* life << 3 | lane + 1 */
    uint64_t undo_count; /* storing 0 commits */
    Undo undo[UNDO_DEPTH];
    uint64_t unused[6];
} Guard;

enum { SLOT_ERROR, SLOT_DATA, SLOT_COUNT };
enum { STORE_OPEN, STORE_DRAINING, STORE_DISCARDING };
enum { ARENA_FLOWING, ARENA_LASTING, ARENA_COUNT };

/* Written under the guard, through the undo log. Read without the guard, a field is a hint that
 * may show a change which is then undone. Offsets count from the start of the file. */
typedef struct {
    uint64_t head, tail, count, bytes;
    uint64_t unfinished;
    uint64_t closed;
    uint64_t staged, staged_bytes;

    uint64_t arena[ARENA_COUNT]; /* the chunks that small records are being added to */
    uint64_t taken;
    uint64_t forgiven; /* task_done calls that the dead owed */
    uint64_t failed_head, failed_tail, failed_count;
    uint64_t slot[SLOT_COUNT], slot_serial[SLOT_COUNT];
    uint64_t extent;      /* bytes of chunks from DATA_START on */
    uint64_t busy_chunks; /* in use, arenas aside */
    uint64_t warm_bytes;
    uint64_t warm[CHUNK_CLASSES], cold[CHUNK_CLASSES]; /* free, with and without their memory */
    uint64_t cooled_at, warm_until; /* hints, and not logged: see heap.c */
    uint64_t dropped;               /* staged records that were freed unpublished */
    uint64_t unused;
} Store;

typedef struct {
    uint64_t next_free, size_class, backed, used, live;
} Chunk;

/* Record.info = references << 16 | RECORD_WARM | RECORD_LISTED | failures << 8 | encoding
 * WARM is a hint: a large record in reused memory, whose pages its users have probably mapped. */
enum {
    ENCODING_BYTES, ENCODING_PICKLE, ENCODING_PARTS, ENCODING_MASK = 0xFF,
    RECORD_FAILURE = 0x100, RECORD_FAILURES = 0xF00, RECORD_LISTED = 0x1000, RECORD_WARM = 0x2000,
    RECORD_REFERENCE = 0x10000
};

typedef struct {
    uint64_t next, size, info;
} Record;

/* Header.barrier = generation << 24 | BARRIER_BROKEN | arrivals */
enum { BARRIER_ARRIVALS = 0x7FFFFF, BARRIER_BROKEN = 0x800000, BARRIER_SHIFT = 24 };

/* Fixed before the segment has a name. The first three fields stay put in every format version. */
typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t word_size;
    uint32_t kind;
    uint32_t is_private;
    uint32_t name_size;
    uint32_t spec_size;
    uint64_t size;      /* groups, permits, parties, items or bytes */
    uint64_t max_bytes;
    uint64_t unused[2];
} Identity;

typedef struct {
    Identity identity;
    Line lines[LINE_COUNT];
    Mark mark;

    uint32_t seats_used;   /* only rises, and before a seat's first use */
    uint32_t seats_backed; /* only rises, and after the memory is there */
    uint64_t lives;
    uint64_t in_transit;   /* pickles of a private object that nobody has loaded yet */
    uint64_t pickles;
    uint64_t unused[4];

    uint64_t tickets;
    uint64_t contended, waited, recoveries; /* statistics; a kill may lose one count */
    uint64_t barrier;
    uint64_t unused_too[3];

    uint64_t words[WORD_COUNT]; /* each kind's own; changed by compare-and-swap */
    Guard guard;
    Store store;
    uint32_t loaded[64]; /* recent pickles, so that loading one twice counts once */
    char note[64];       /* what the holder is doing; may be torn */
    char name[MAX_NAME];
} Header;
