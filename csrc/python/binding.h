/* The thin CPython types. All of this runs under the GIL, which is what guards its own state. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../gate.h"
#include "../signals.h"
#include "../store.h"

#ifdef Py_GIL_DISABLED
#error "shmlock needs a build of CPython that has the GIL"
#endif

#define TYPE(name) PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmlock.segment.native." name
#define FASTCALL PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames
#define FAST_METHOD(name, function, doc) \
    {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL | METH_KEYWORDS, doc}
#define METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))function, flags, doc}

typedef struct Attachment Attachment;
typedef struct Handle Handle;
typedef struct Statement Statement;
typedef struct Wait Wait;

/* owner.c */

typedef struct {
    uint64_t thread; /* never reused, unlike a thread's id */
    uint32_t thread_id;
    PyObject *task;
} Owner;

typedef struct {
    uint64_t state_id, context_version;
    Owner owner;
} OwnerCache;

extern OwnerCache owner_cache;
const Owner *owner_find(PyThreadState *state);
void owner_forget_in_child(void);

/* A task runs inside a context of its own, so the owner cannot change while the context does not. */
static inline const Owner *owner_now(void)
{
    PyThreadState *state = PyThreadState_Get();
    if (LIKELY(state->id == owner_cache.state_id && state->context_ver == owner_cache.context_version))
        return &owner_cache.owner;
    return owner_find(state);
}

static inline bool same_owner(const Owner *one, const Owner *other)
{
    return one->thread == other->thread && one->task == other->task;
}

/* attachment.c and claim.c */

/* Of a hold that is shared with jobs. */
typedef struct {
    void *pin;           /* the caller's share in `life`, or NULL if nothing is lent */
    uint64_t life;       /* the seat's meanwhile */
    uint64_t token_life; /* the tokens' alone, to tell whether anybody still has one */
    uint32_t jobs;       /* more than one if a signal handler runs another */
    uint32_t heir;       /* the pid of a dead job whose offspring may be at work, and keep the hold */
} Loan;

/* This process's side of one seat. Claims are reused but never freed, so a stale pointer to one can
 * be told by its serial. */
typedef struct Claim {
    struct Claim *next, *previous;
    Attachment *attachment;
    Seat *seat;
    uint64_t serial, forks;
    Owner owner;
    const Handle *via; /* only ever compared */
    uint32_t want, rules, depth, scoped;
    uint32_t inner, inner_want; /* entries of a group from inside a hold that stands alone */
    uint64_t deaths_seen;
    bool in_block;     /* of a permit: a block knows its index, and will give it back */
    bool in_statement; /* and that block's __exit__ knows this very claim */
    Loan loan;
} Claim;

/* One for each segment that the process has open. Handles, waits and holds each keep a reference. */
struct Attachment {
    PyObject_HEAD
    Claim *held, *spare;
    int spare_count, handles;
    int inherited;       /* references of the parent's holds, to drop in a forked child */
    bool forked_holding;
    bool in_transit;     /* keeps a reference for the sake of pickles */
    uint32_t forfeited_by; /* the thread that was interrupted out of retaking a condition's lock */
    uint32_t forfeited;    /* how many of its blocks have yet to be left */
    Segment segment;
    PyObject *name, *file;
    Attachment *next, *previous;
};

extern PyTypeObject AttachmentType;
extern PyMethodDef attachment_functions[];
extern Attachment *attachments;
int attachments_start(void);
void attachment_settle_transit(Attachment *attachment);
PyObject *raise_errno(PyObject *name, int result);

#define SPARE_SEATS 8
Claim *claim_new(Attachment *attachment);
void claim_retire(Claim *claim);
/* Its seat is no longer this process's. */
void claim_forget(Claim *claim);
/* Ends the claim's errand, if it has one, and puts it back. */
void claim_drop(Claim *claim);

static inline Claim *claim_take(Attachment *attachment)
{
    Claim *claim = attachment->spare;
    if (UNLIKELY(!claim))
        return claim_new(attachment);
    attachment->spare = claim->next;
    attachment->spare_count--;
    return claim;
}

static inline void claim_put_back(Claim *claim)
{
    Attachment *attachment = claim->attachment;
    claim->serial++;
    /* Behind a stuck guard a queue's seat could only be orphaned, and nobody could reap it. */
    if (UNLIKELY(attachment->spare_count >= SPARE_SEATS) && !PEEK(claim->seat->owed) &&
        !PEEK(attachment->segment.header->guard.owner)) {
        claim_retire(claim);
        return;
    }
    claim->next = attachment->spare;
    attachment->spare = claim;
    attachment->spare_count++;
}

static inline bool claim_is_still_held(const Claim *claim, uint64_t serial)
{
    return claim->serial == serial && claim->forks == process.forks;
}

int loan_begin_job(Claim *claim);
void loan_show_job(Claim *claim, uint32_t pid);
/* `dead_job` is its pid if it died. True if the caller goes on under the hold, and so must mark that death. */
bool loan_end_job(Claim *claim, uint32_t dead_job, uint32_t shown_before);
/* Ends the loan too, if nobody has a token. */
int loan_mark_death(Claim *claim, uint32_t job);
/* Whether what a dead job started may still be at work. If no longer, the loan ends. */
bool loan_has_heir(Claim *claim);
/* At the last release. True if the seat is left to the tokens, to pass on as a dead holder's after them. */
bool loan_bequeath(Claim *claim);

/* Before a release of a hold whose user was never told: the next owner is told instead. */
static inline void seat_spoil_unseen_permit(Seat *seat)
{
    uint32_t permit = PEEK(seat->permit);
    if (permit & PERMIT_ABANDONED)
        POKE(seat->permit, permit | PERMIT_SPOILED);
}

static inline void seat_sign(Seat *seat, const Owner *owner, uint32_t flags)
{
    POKE(seat->thread, owner->thread_id);
    POKE(seat->task, (uintptr_t)owner->task);
    POKE(seat->flags, flags);
}

/* handle.c */

/* A way into a gate. */
typedef struct {
    Handle *handle;
    uint32_t want, rules, sponsor;
    uint64_t timeout;
} Entry;

/* What a `with` statement can enter: a Hold, or a Handle. */
#define ENTERABLE_HEAD \
    PyObject_HEAD \
    Entry entry; \
    Statement *pending;

typedef struct {
    ENTERABLE_HEAD
} Enterable;

struct Handle {
    ENTERABLE_HEAD
    Attachment *attachment; /* NULL once closed */
    PyObject *repair;       /* NULL for none */
    PyObject *labels;       /* label to group */
    PyObject *permits;      /* Seat.permit to what `with` gives */
    char never_spins; /* spinning keeps the GIL from a thread that the caller has just woken */
};

extern PyTypeObject HandleType;
Attachment *handle_revive(Handle *handle);
/* Raises what the handle's `_error` method makes of these. */
PyObject *handle_fail(Handle *handle, const char *reason, uint32_t want);
int handle_report_slow(Handle *handle, Attachment *attachment);
/* After EBUSY: lets other threads and signal handlers run. -1 if that raised or the time is up. */
int handle_await_guard(Handle *handle, uint64_t deadline);

static inline Attachment *handle_attachment(Handle *handle)
{
    Attachment *attachment = handle->attachment;
    return LIKELY(attachment && attachment->segment.life) ? attachment : handle_revive(handle);
}

/* Logs what this process has found out. Runs Python code. */
static inline int handle_report(Handle *handle, Attachment *attachment)
{
    return UNLIKELY(PEEK(attachment->segment.notices)) ? handle_report_slow(handle, attachment) : 0;
}

/* Repeats a guarded call until it gets the guard. Negative, with an exception set, if it fails. */
#define UNTIL_GUARDED(handle, attachment, deadline, call) __extension__({ \
    int result_; \
    uint64_t forks_ = process.forks; \
    Attachment *kept_ = (Attachment *)Py_NewRef(attachment); \
    while ((result_ = (call)) == -EBUSY && !handle_await_guard((handle), (deadline)) && forks_ == process.forks) \
        continue; \
    if (result_ < 0 && !PyErr_Occurred()) \
        raise_errno(kept_->name, result_); \
    Py_DECREF(kept_); \
    result_; })

/* arguments.c. A timeout is in nanoseconds, or NEVER. */

int parse_arguments(const char *function, const char *const *names, int required, FASTCALL, PyObject **values);
typedef enum { NEGATIVE_AS_LOCK, NEGATIVE_AS_ZERO, NEGATIVE_IS_WRONG } Negative;
int parse_timeout(PyObject *value, Negative negative, uint64_t *timeout);
int parse_blocking(PyObject *blocking, PyObject *block, PyObject *seconds, uint64_t *timeout);
int timeout_converter(PyObject *value, void *timeout);

static inline uint64_t deadline_after(uint64_t timeout) { return timeout == NEVER ? NEVER : clock_now() + timeout; }

/* codec.c */

/* An item that is ready to be stored. */
typedef struct {
    PyObject *data, *buffers;
    uint64_t size;
    uint32_t encoding;
} Parcel;

int parcel_make(PyObject *item, Parcel *parcel);
void parcel_clear(Parcel *parcel);
int parcel_write(Segment *segment, const Parcel *parcel, const Payload *payload);
/* Copies out; then unpickles. The record may be freed in between. */
int parcel_read(Attachment *attachment, const Payload *payload, Parcel *parcel);
PyObject *parcel_open(Parcel *parcel);

/* wait.c */

/* Each step gives 1 with the wait's result set, 0 to go on waiting, or -1. */
typedef struct {
    int (*begin)(Wait *);    /* optional; before each attempt of a task, and the first of a thread */
    int (*conclude)(Wait *); /* the attempt succeeded */
    int (*expire)(Wait *);
} Plan;

struct Wait {
    PyObject_HEAD
    const Plan *plan;
    Waiter waiter;
    Handle *handle;
    Attachment *attachment;
    Claim *claim;
    Owner owner;
    uint64_t forks, timeout, deadline, check_at;
    bool is_async, may_end, started;
    PyObject *suspicion; /* what the last look for a deadlock saw */
    PyObject *result;

    Entry entry;
    Statement *statement;
    bool is_block;

    Parcel parcel;
    Payload payload;
    Bounds bounds;
    PyObject *errand;
    bool was_busy, gives_index;
};

extern PyTypeObject WaitType;
Wait *wait_new(Handle *handle, const Plan *plan, uint64_t timeout, bool is_async);
int wait_for(Wait *wait);
void wait_end(Wait *wait);
/* Takes the reference. Gives the result, or for a task a coroutine that will. */
PyObject *wait_finish(Wait *wait);
int wait_result(Wait *wait, PyObject *result);
int wait_succeed(Wait *wait);
int wait_give_up(Wait *wait);

/* entry.c */

/* One `with` statement's own __exit__, or its __enter__. */
struct Statement {
    PyObject_HEAD
    vectorcallfunc call;
    Enterable *subject;
    Claim *claim; /* set once it has entered */
    uint64_t serial, forks;
    uint64_t state_id, context_version; /* where it was looked up */
};

typedef enum { AS_CALL, AS_BLOCK, AS_TASK_CALL, AS_TASK_BLOCK } Manner;
PyObject *entry_acquire(const Entry *entry, uint64_t timeout, Manner manner, Statement *statement);
Claim *entry_find_claim(Attachment *attachment, const Entry *entry, const Owner *owner);
void entry_release_claim(Claim *claim, const Entry *entry);
/* As entry_find_claim for the caller, but raises if there is none. */
Claim *entry_own_claim(const Entry *entry);
PyObject *entry_release(const Entry *entry);
PyObject *entry_release_permit(const Entry *entry, bool ends_block);
/* Releases every level at once, as a condition's wait does, and takes them back. */
int entry_suspend(const Entry *entry, uint32_t *depth);
int entry_resume(const Entry *entry, uint32_t depth);

static inline bool claim_has(const Claim *claim, uint32_t want)
{
    return claim->want == want || (claim->inner && claim->inner_want == want);
}

/* statement.c, scope.c, locks.c, records.c, errand.c, signal_calls.c */

/* share.c */
PyObject *share_new(Enterable *hold, PyObject *permit_index);
void shares_start_child(void);

extern PyTypeObject ShareType, StatementType, BinderType, ReadyType, ScopeType, WindowType;
extern PyTypeObject GatedType, MutexType, PermitsType, GroupsType, ReadWriteType, HoldType, RecordsType, LogType, ErrandType;
/* From 3.14 `with` calls a plain method without binding it, which is cheaper than any descriptor of ours. */
#if PY_VERSION_HEX >= 0x030E0000
PyObject *statement_enter(Enterable *subject, PyObject *unused);
#define ENTER_METHOD METHOD("__enter__", statement_enter, METH_NOARGS, NULL),
#else
#define ENTER_METHOD
#endif
int statement_install(PyTypeObject *type);
PyObject *ready_new(PyObject *value);
PyObject *hold_new(const Entry *entry);
PyObject *errand_new(Handle *handle, PyObject *unused);
void errand_adopt(PyObject *errand, Claim *claim, const Payload *payload);
/* The taken record will not be delivered again, whatever happens next. */
void records_finish(Claim *claim, const Payload *payload, uint32_t errand);
PyObject *records_take(Handle *handle, PyObject *errand, uint64_t timeout);
int parse_queue_timeout(PyObject *block, PyObject *seconds, uint64_t *timeout);
PyObject *window_new(Handle *handle, PyObject *args);
extern PyMethodDef signal_functions[];
