/* Acquiring and releasing: owners, re-entry and repair, around the gate. Between entering the gate
 * and returning to the caller, any Python code that raises is followed by a release. */
#include "binding.h"

static bool stands_alone(uint32_t want) { return state_group(want) == GROUP_ALONE; }
static bool same_line(uint32_t one, uint32_t other) { return state_line(one) == state_line(other); }

static inline void show_hold(const Claim *claim)
{
    POKE(claim->seat->depth, claim->depth);
    POKE(claim->seat->flags, claim->rules & RULE_OWNED || claim->scoped ? FLAG_OWNED : 0);
}

static inline void record_hold(Claim *claim, const Entry *entry, uint32_t want, const Owner *owner)
{
    Attachment *attachment = claim->attachment;
    claim->owner = *owner;
    Py_XINCREF(owner->task); /* so that no later task has its address */
    claim->via = entry->handle;
    claim->want = want;
    claim->rules = entry->rules;
    claim->depth = 1;
    claim->scoped = want == entry->want && entry->rules & RULE_SCOPED;
    claim->inner = 0;
    claim->deaths_seen = LOAD(attachment->segment.header->mark.deaths);
    claim->previous = NULL;
    if ((claim->next = attachment->held))
        claim->next->previous = claim;
    attachment->held = claim;
    Py_INCREF(attachment); /* a hold outlives every handle */
    show_hold(claim);
}

static inline void end_hold(Claim *claim)
{
    Attachment *attachment = claim->attachment;
    PyObject *task = claim->owner.task;
    bool is_bequeathed = UNLIKELY(claim->loan.pin) && loan_bequeath(claim);
    if (LIKELY(!is_bequeathed))
        gate_leave(&attachment->segment, claim->seat, claim->want);
    *(claim->previous ? &claim->previous->next : &attachment->held) = claim->next;
    if (claim->next)
        claim->next->previous = claim->previous;
    if (LIKELY(!is_bequeathed))
        claim_put_back(claim);
    else
        claim_forget(claim);
    Py_DECREF(attachment);
    Py_XDECREF(task);
}

static void release_level(Claim *claim, uint32_t want)
{
    if (claim->want != want) {
        claim->inner--;
    } else if (!--claim->depth && !claim->inner) {
        end_hold(claim);
        return;
    } else if (!claim->depth) {
        claim->want = claim->inner_want;
        claim->depth = claim->inner;
        claim->inner = 0;
        if (!loan_has_heir(claim))
            gate_downgrade(&claim->attachment->segment, claim->seat, claim->want);
    }
    claim->scoped = LESSER(claim->scoped, claim->depth + claim->inner);
    show_hold(claim);
}

void entry_release_claim(Claim *claim, const Entry *entry)
{
    if (LIKELY(claim->depth == 1 && !claim->inner)) {
        end_hold(claim);
        return;
    }
    claim->scoped -= entry->rules & RULE_SCOPED && claim->scoped;
    release_level(claim, entry->want);
}

static bool nest(Claim *claim, const Entry *entry)
{
    if (claim->want == entry->want) {
        claim->depth++;
    } else if (stands_alone(claim->want) && same_line(claim->want, entry->want) &&
               (!claim->inner || claim->inner_want == entry->want)) {
        claim->inner++;
        claim->inner_want = entry->want;
    } else {
        return false;
    }
    claim->scoped += !!(entry->rules & RULE_SCOPED);
    show_hold(claim);
    return true;
}

static Claim *enter_again(Attachment *attachment, const Entry *entry, const Owner *owner)
{
    for (Claim *claim = entry->rules & RULE_NESTS ? attachment->held : NULL; claim; claim = claim->next)
        if (same_owner(&claim->owner, owner) && nest(claim, entry))
            return claim;
    return NULL;
}

static PyObject *permit_of(Handle *handle, const Claim *claim)
{
    uint32_t permit = PEEK(claim->seat->permit), index = permit & PERMIT_INDEX;
    PyObject *known = handle->permits;
    if (LIKELY(permit == index && known && index < PyList_GET_SIZE(known) && PyList_GET_ITEM(known, index) != Py_None))
        return Py_NewRef(PyList_GET_ITEM(known, index));
    if (claim->rules & RULE_FOR_JOB)
        seat_spoil_unseen_permit(claim->seat);
    return PyObject_CallMethod((PyObject *)handle, "_permit", "IN", index, PyBool_FromLong(permit & PERMIT_ABANDONED));
}

/* For a hold that the caller is not going to get. */
OUT_OF_LINE static void take_away(Claim *claim, uint64_t serial, const Entry *entry)
{
    if (claim_is_still_held(claim, serial)) {
        seat_spoil_unseen_permit(claim->seat);
        entry_release_claim(claim, entry);
    }
}

/* What the caller gets for a hold. */
static inline PyObject *hand_over(Claim *claim, const Entry *entry, Manner manner, Statement *statement)
{
    uint64_t serial = claim->serial;
    bool is_block = manner == AS_BLOCK || manner == AS_TASK_BLOCK;
    claim->in_block = is_block;
    claim->in_statement = statement;
    PyObject *value = is_block && state_group(entry->want) == GROUP_PERMIT
                          ? permit_of(entry->handle, claim)
                          : Py_NewRef(manner == AS_TASK_BLOCK ? Py_None : Py_True);
    if (UNLIKELY(!value) || (claim_is_still_held(claim, serial) && handle_report(entry->handle, claim->attachment))) {
        take_away(claim, serial, entry);
        Py_XDECREF(value);
        return NULL;
    }
    if (statement) {
        statement->claim = claim;
        statement->serial = serial;
    }
    return value;
}

/* The claim stands alone. It ends up as `entry` wanted it, or released. */
static int repair(Claim *claim, const Entry *entry)
{
    uint64_t serial = claim->serial;
    PyObject *done = mark_stands(&claim->attachment->segment)
                         ? PyObject_CallMethod((PyObject *)entry->handle, "_run_repair", NULL)
                         : Py_NewRef(Py_None);
    Py_XDECREF(done);
    if (!claim_is_still_held(claim, serial)) {
        if (done)
            handle_fail(entry->handle, "not held", entry->want);
        return -1;
    }
    if (!done) {
        end_hold(claim);
        return -1;
    }
    if (claim->want != entry->want) {
        claim->depth = 1;
        claim->inner = 0;
        nest(claim, entry);
        release_level(claim, claim->want);
    }
    return 0;
}

static Manner manner_of(const Wait *wait)
{
    return wait->is_async ? (wait->is_block ? AS_TASK_BLOCK : AS_TASK_CALL) : wait->is_block ? AS_BLOCK : AS_CALL;
}

static bool is_only_thread(void)
{
    return !PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get()));
}

/* Why a hold of the waiting thread makes the wait endless, if it does. */
static const char *self_deadlock(const Wait *wait, const Claim *claim)
{
    bool is_owned = claim->rules & RULE_OWNED || claim->scoped;
    if (!same_owner(&claim->owner, &wait->owner))
        return !wait->is_async && !wait->may_end && (is_owned || (claim->owner.task && wait->owner.task)) ? "other task" : NULL;
    if (claim->rules & RULE_OWNED && !stands_alone(claim->want))
        return wait->timeout ? "upgrade" : NULL;
    if (wait->attachment->segment.identity.kind == KIND_CRITICAL_SECTION)
        return wait->timeout ? "self" : NULL;
    bool nobody_else_can = claim->rules & RULE_NESTS && !wait->is_async && is_only_thread();
    return wait->timeout == NEVER && (is_owned || nobody_else_can) ? "self" : NULL;
}

/* Looks at what the waiting thread already holds here. */
static int begin(Wait *wait)
{
    const Entry *entry = &wait->entry;
    Segment *segment = &wait->attachment->segment;
    Claim *again = enter_again(wait->attachment, entry, &wait->owner);
    if (again)
        return wait_result(wait, hand_over(again, entry, manner_of(wait), wait->statement));
    uint32_t stuck = 0, active_group;
    for (Claim *claim = wait->attachment->held; claim; claim = claim->next) {
        if (claim->owner.thread != wait->owner.thread || !same_line(claim->want, entry->want))
            continue;
        if (claim->want == entry->want && state_group(entry->want) < GROUP_PERMIT) {
            if (!wait->is_async || !claim->owner.task) /* that member cannot leave before this wait ends */
                wait->waiter.sponsor = process.pid;
            continue;
        }
        const char *reason = self_deadlock(wait, claim);
        if (reason && ++stuck >= segment->permit_count)
            return handle_fail(entry->handle, reason, entry->want), -1;
    }
    /* A member that waits for its helper would never let it be alone. */
    bool joins = wait->waiter.sponsor && gate_count(segment, &active_group) && active_group == state_group(entry->want);
    wait->waiter.repairs = entry->handle->repair && !joins;
    return 0;
}

static int conclude(Wait *wait)
{
    Claim *claim = wait->claim;
    const Entry *entry = &wait->entry;
    uint32_t entered_as = PEEK(claim->seat->state) & ~(uint32_t)PHASE_MASK;
    if (!wait->handle->attachment) { /* closed meanwhile, so it could never be released */
        seat_spoil_unseen_permit(claim->seat);
        gate_leave(&wait->attachment->segment, claim->seat, entered_as);
        return wait_result(wait, handle_fail(wait->handle, "closed", 0));
    }
    park_leave(&wait->waiter, true);
    wait->claim = NULL;
    POKE(claim->seat->since, clock_coarse());
    record_hold(claim, entry, entered_as, &wait->owner);
    if (wait->waiter.repairs && stands_alone(entered_as) && repair(claim, entry))
        return -1;
    uint64_t serial = claim->serial;
    int outcome = wait_result(wait, hand_over(claim, entry, manner_of(wait), wait->statement));
    /* A signal that came during the wait would otherwise raise just after acquire(), with the hold kept. */
    if (outcome > 0 && manner_of(wait) == AS_CALL && PyErr_CheckSignals()) {
        take_away(claim, serial, entry);
        return -1;
    }
    return outcome;
}

static int expire(Wait *wait)
{
    wait_end(wait);
    if (handle_report(wait->handle, wait->attachment))
        return -1;
    return wait->is_block ? wait_result(wait, handle_fail(wait->handle, "timeout", wait->entry.want)) : wait_give_up(wait);
}

static PyObject *acquire_slow(const Entry *entry, uint64_t timeout, Manner manner, Statement *statement)
{
    static const Plan plan = {begin, conclude, expire};
    Wait *wait = wait_new(entry->handle, &plan, timeout, manner >= AS_TASK_CALL);
    if (!wait)
        return NULL;
    wait->waiter = gate_waiter(&wait->attachment->segment, NULL, entry->want, entry->sponsor);
    wait->entry = *entry;
    wait->is_block = manner == AS_BLOCK || manner == AS_TASK_BLOCK;
    wait->statement = (Statement *)Py_XNewRef(statement);
    return wait_finish(wait);
}

/* NULL with no exception set if it would have to wait, or to repair. */
static inline Claim *enter_at_once(Attachment *attachment, const Entry *entry, const Owner *owner)
{
    Segment *segment = &attachment->segment;
    Claim *claim = UNLIKELY(attachment->held) ? enter_again(attachment, entry, owner) : NULL;
    if (claim)
        return claim;
    const Line *line = &segment->header->lines[state_line(entry->want)];
    uint64_t now = line_clock(segment, line);
    if (!stands_alone(entry->want) && UNLIKELY(now >= segment->patrol_at))
        seats_patrol_in_passing(segment, now);
    if (UNLIKELY(!line_is_open(line, now) || (entry->handle->repair && mark_stands(segment))) ||
        !(claim = claim_take(attachment)))
        return NULL;
    seat_sign(claim->seat, owner, 0);
    POKE(claim->seat->since, now);
    if (LIKELY(gate_enter(segment, claim->seat, entry->want))) {
        if (LIKELY(!entry->handle->repair || !mark_stands(segment))) {
            record_hold(claim, entry, entry->want, owner);
            return claim;
        }
        gate_leave(segment, claim->seat, entry->want);
    }
    claim_put_back(claim);
    return NULL;
}

PyObject *entry_acquire(const Entry *entry, uint64_t timeout, Manner manner, Statement *statement)
{
    if (manner == AS_TASK_CALL) /* nothing happens until it is awaited */
        return acquire_slow(entry, timeout, manner, statement);
    const Owner *owner = owner_now();
    Attachment *attachment = LIKELY(owner) ? handle_attachment(entry->handle) : NULL;
    Claim *claim = LIKELY(attachment) ? enter_at_once(attachment, entry, owner) : NULL;
    if (UNLIKELY(!claim))
        return PyErr_Occurred() ? NULL : acquire_slow(entry, timeout, manner, statement);
    PyObject *value = hand_over(claim, entry, manner, statement);
    return manner == AS_TASK_BLOCK ? ready_new(value) : value;
}

/* The caller's own hold or, where any thread may release, the oldest that no block is going to. */
Claim *entry_find_claim(Attachment *attachment, const Entry *entry, const Owner *owner)
{
    Claim *other = NULL;
    for (Claim *claim = attachment->held; claim; claim = claim->next) {
        if (!claim_has(claim, entry->want))
            continue;
        if (same_owner(&claim->owner, owner))
            return claim;
        if (!other || claim->depth > claim->scoped)
            other = claim;
    }
    return entry->rules & RULE_OWNED ? NULL : other;
}

static inline Claim *claim_to_release(const Entry *entry)
{
    const Owner *owner = owner_now();
    Attachment *attachment = LIKELY(owner) ? handle_attachment(entry->handle) : NULL;
    Claim *claim = LIKELY(attachment) ? entry_find_claim(attachment, entry, owner) : NULL;
    if (UNLIKELY(attachment && !claim))
        handle_fail(entry->handle, "not held", entry->want);
    return claim;
}

Claim *entry_own_claim(const Entry *entry) { return claim_to_release(entry); }

PyObject *entry_release(const Entry *entry)
{
    Claim *claim = claim_to_release(entry);
    if (UNLIKELY(!claim))
        return NULL;
    entry_release_claim(claim, entry);
    Py_RETURN_NONE;
}

/* A block goes on using its permit's index, so any other permit is given back first. A bare call of
 * __exit__ does not know its own, but can tell that it is none of a `with` statement's. */
static int reluctance(const Claim *claim, bool ends_block)
{
    return claim->in_statement ? 2 : claim->in_block != ends_block;
}

PyObject *entry_release_permit(const Entry *entry, bool ends_block)
{
    Claim *claim = claim_to_release(entry);
    if (UNLIKELY(!claim))
        return NULL;
    for (Claim *other = claim->attachment->held; other && reluctance(claim, ends_block); other = other->next)
        if (reluctance(other, ends_block) < reluctance(claim, ends_block))
            claim = other;
    entry_release_claim(claim, entry);
    Py_RETURN_NONE;
}

int entry_suspend(const Entry *entry, uint32_t *depth)
{
    Claim *claim = claim_to_release(entry);
    if (!claim)
        return -1;
    *depth = claim->depth;
    end_hold(claim);
    return 0;
}

/* Signal handlers run as usual. The first exception waits until the lock is back, since the caller's
 * `with` is about to release it; a second one ends the wait. */
int entry_resume(const Entry *entry, uint32_t depth)
{
    PyObject *type, *value, *traceback;
    uint64_t forks = process.forks;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *entered = entry_acquire(entry, NEVER, AS_CALL, NULL);
    if (!entered && !type && forks == process.forks) {
        PyErr_Fetch(&type, &value, &traceback);
        entered = entry_acquire(entry, NEVER, AS_CALL, NULL);
    }
    Attachment *attachment = entry->handle->attachment;
    if (!entered) {
        if (attachment) {
            attachment->forfeited_by = (uint32_t)PyThread_get_thread_native_id();
            attachment->forfeited = depth;
        }
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
        return -1;
    }
    Py_DECREF(entered);
    if (attachment && attachment->held) {
        attachment->held->depth = depth;
        show_hold(attachment->held);
    }
    PyErr_Restore(type, value, traceback);
    return type ? -1 : 0;
}
