#include "store.h"

#include <string.h>

#define DISCARD_BATCH 4096
#define GUARDED(change) __extension__({ \
    int entered_ = guard_enter(segment); \
    entered_ ? entered_ : guard_leave(segment, (change)); })

static Store *store_of(Segment *segment) { return &segment->header->store; }

static void describe(Segment *segment, uint64_t offset, Payload *payload)
{
    const Record *record = record_at(segment, offset);
    *payload = (Payload){.offset = offset, .size = record->size, .encoding = record->info & ENCODING_MASK};
    char **bytes = payload->size <= LARGEST_PACKED ? &payload->bytes : record->info & RECORD_WARM ? &payload->warm : NULL;
    if (UNLIKELY(payload->size > store_of(segment)->extent))
        guard_data(segment, 0, 0);
    else if (bytes)
        *bytes = (char *)guard_data(segment, offset, sizeof(Record) + payload->size) + sizeof(Record);
}

/* Gives `payload` a place, with one reference. */
static int create(Segment *segment, Payload *payload, Placement placement)
{
    uint64_t offset;
    int result = heap_allocate(segment, payload->size, placement, &offset);
    if (result < 0)
        return result;
    uint64_t info = RECORD_REFERENCE | (result ? RECORD_WARM : 0) | payload->encoding;
    *record_at(segment, offset) = (Record){.size = payload->size, .info = info};
    describe(segment, offset, payload);
    return segment->trouble;
}

/* The last step of a change, as heap_free is. */
static void release(Segment *segment, uint64_t offset)
{
    Record *record = record_at(segment, offset);
    if (record->info >= 2 * RECORD_REFERENCE)
        BUMP(record->info, -RECORD_REFERENCE);
    else
        heap_free(segment, offset);
}

static void link_last(Segment *segment, uint64_t *head, uint64_t *tail, uint64_t first, uint64_t last)
{
    guard_log(segment, *head ? &record_at(segment, *tail)->next : head, first);
    SET(*tail, last);
}

static void append(Segment *segment, uint64_t first, uint64_t last, uint64_t count, uint64_t bytes, uint64_t *index)
{
    Store *store = store_of(segment);
    *index = store->count;
    link_last(segment, &store->head, &store->tail, first, last);
    BUMP(store->bytes, bytes);
    BUMP(store->unfinished, count);
    BUMP(store->count, count);
}

static uint64_t unlink_first(Segment *segment)
{
    Store *store = store_of(segment);
    uint64_t offset = store->head;
    const Record *record = record_at(segment, offset);
    SET(store->head, record->next);
    BUMP(store->bytes, -record->size);
    BUMP(store->count, -1);
    return offset;
}

static void count_finished(Segment *segment, uint64_t count)
{
    Store *store = store_of(segment);
    BUMP(store->unfinished, -LESSER(count, store->unfinished));
}

/* Waking is for after the commit, and outside the guard. */
static void wake_waiters(Segment *segment)
{
    Store *store = store_of(segment);
    if (LOAD(store->closed) && !LOAD(store->count) && !LOAD(store->taken))
        line_wake_all(segment, LINE_GET);
    else if (LOAD(store->count))
        line_wake(segment, LINE_GET);
    line_wake(segment, LINE_PUT);
    if (!LOAD(store->unfinished))
        line_wake(segment, LINE_WATCH);
}

bool store_has_room(Segment *segment, Bounds bounds, uint64_t size)
{
    Store *store = store_of(segment);
    uint64_t items = LOAD(store->count) + LOAD(store->staged);
    bool has_place = items < bounds.items || bounds.items == UNBOUNDED; /* whatever a damaged count says */
    return !items || (has_place && LOAD(store->bytes) + LOAD(store->staged_bytes) + size <= bounds.bytes);
}

static bool is_exhausted(const Store *store)
{
    uint64_t closed = LOAD(store->closed);
    return closed == STORE_DISCARDING || (closed && !LOAD(store->count) && !LOAD(store->taken));
}

bool store_has_item(Waiter *waiter)
{
    Store *store = store_of(waiter->segment);
    return LOAD(store->count) || is_exhausted(store);
}

static int admit(Segment *segment, Bounds bounds, uint64_t size)
{
    return store_of(segment)->closed ? -ESHUTDOWN : store_has_room(segment, bounds, size) ? 0 : -EAGAIN;
}

static int put(Segment *segment, const Payload *item, Bounds bounds, uint64_t *index)
{
    Payload stored = *item;
    int result = admit(segment, bounds, item->size);
    if (result || (result = create(segment, &stored, PLACE_FLOWING)))
        return result;
    memcpy(stored.bytes, item->bytes, item->size);
    STEP("put.copied");
    append(segment, stored.offset, stored.offset, 1, item->size, index);
    return 0;
}

int store_put(Segment *segment, const Payload *payload, Bounds bounds, uint64_t *index)
{
    int result = GUARDED(put(segment, payload, bounds, index));
    STEP("put.done");
    if (!result)
        line_wake(segment, LINE_GET);
    return result;
}

/* The state comes first and Seat.record, through the undo log, second: with no record it means nothing. */
void errand_begin(Seat *seat, uint32_t errand)
{
    STORE(seat->state, state_of(LINE_ERRAND, errand) | PHASE_IN);
}

static int stage(Segment *segment, Seat *seat, Payload *payload, Placement placement, Bounds bounds, uint64_t after)
{
    Store *store = store_of(segment);
    int result = placement == PLACE_FLOWING ? admit(segment, bounds, payload->size) : 0;
    if (result || (result = create(segment, payload, placement)))
        return result;
    errand_begin(seat, ERRAND_STAGING);
    guard_log(segment, after ? &record_at(segment, after)->next : &seat->record, payload->offset);
    BUMP(store->staged, 1);
    BUMP(store->staged_bytes, payload->size);
    return 0;
}

/* Room for a record that only this seat knows of, chained behind `after` if that is not 0. */
int store_stage(Segment *segment, Seat *seat, Payload *payload, Placement placement, Bounds bounds, uint64_t after)
{
    int result = GUARDED(stage(segment, seat, payload, placement, bounds, after));
    STEP("put.staged");
    return result;
}

static void unstage(Segment *segment, Seat *seat, uint64_t rest, uint64_t count, uint64_t bytes)
{
    SET(seat->record, rest);
    BUMP(store_of(segment)->staged, -count);
    BUMP(store_of(segment)->staged_bytes, -bytes);
}

static int publish(Segment *segment, Seat *seat, uint64_t last, uint64_t count, uint64_t bytes, uint64_t *index)
{
    if (store_of(segment)->closed)
        return -ESHUTDOWN;
    append(segment, seat->record, last, count, bytes, index);
    unstage(segment, seat, 0, count, bytes);
    return 0;
}

int store_publish(Segment *segment, Seat *seat, uint64_t last, uint64_t count, uint64_t bytes, uint64_t *index)
{
    STEP("put.written");
    int result = GUARDED(publish(segment, seat, last, count, bytes, index));
    STEP("put.published");
    if (!result)
        line_wake(segment, LINE_GET);
    return result;
}

static int get(Segment *segment, Seat *seat, Payload *payload, char *buffer)
{
    Store *store = store_of(segment);
    if (is_exhausted(store))
        return -ESHUTDOWN;
    if (!store->count)
        return -EAGAIN;
    describe(segment, unlink_first(segment), payload);
    STEP("get.unlinked");
    if (segment->trouble)
        return segment->trouble;
    if (buffer && payload->size <= LARGEST_INLINE) {
        payload->bytes = memcpy(buffer, payload->bytes, payload->size);
        BUMP(seat->owed, 1);
        heap_free(segment, payload->offset);
        return 0;
    }
    POKE(seat->since, clock_coarse());
    errand_begin(seat, ERRAND_TAKING);
    SET(seat->record, payload->offset);
    BUMP(store->taken, 1);
    return 1;
}

int store_get(Segment *segment, Seat *seat, Payload *payload, char *buffer)
{
    int result = GUARDED(get(segment, seat, payload, buffer));
    STEP("get.done");
    if (result >= 0 && UNLIKELY(LOAD(store_of(segment)->closed)))
        wake_waiters(segment);
    else if (result >= 0)
        line_wake(segment, LINE_PUT);
    return result;
}

static Seat *find_debtor(Segment *segment, Seat *own)
{
    Seat *other = NULL;
    if (own->owed)
        return own;
    FOR_EACH_SEAT(seat, segment) {
        if (seat->owed && PEEK(seat->life) == segment->life)
            return seat;
        other = seat->owed ? seat : other;
    }
    return other;
}

static int settle_loose(Segment *segment, Seat *seat);

/* Any process may finish what another got, even after that one's debt was forgiven. */
static int task_done(Segment *segment, Seat *own)
{
    Store *store = store_of(segment);
    /* A get whose errand is still loose has not run up its debt yet, and would do so after paying it. */
    if (!own->owed)
        FOR_EACH_SEAT(seat, segment)
            if (settle_loose(segment, seat) < 0)
                return -EUCLEAN;
    Seat *debtor = find_debtor(segment, own);
    if (store->forgiven && (!debtor || PEEK(debtor->life) != segment->life || !store->unfinished)) {
        BUMP(store->forgiven, -1);
        return 0;
    }
    if (!store->unfinished)
        return -ERANGE;
    if (debtor)
        BUMP(debtor->owed, -1);
    count_finished(segment, 1);
    return 0;
}

int store_task_done(Segment *segment, Seat *seat)
{
    int result = GUARDED(task_done(segment, seat));
    if (!result && !LOAD(store_of(segment)->unfinished))
        line_wake(segment, LINE_WATCH);
    return result;
}

static void set_aside(Segment *segment, uint64_t offset)
{
    Store *store = store_of(segment);
    Payload old, moved;
    describe(segment, offset, &old);
    moved = old;
    if (old.bytes && !segment->trouble && !create(segment, &moved, PLACE_LASTING))
        memcpy(moved.bytes, old.bytes, old.size);
    else
        moved = old;
    Record *record = record_at(segment, moved.offset);
    SET(record->next, 0);
    SET(record->info, record->info | RECORD_LISTED);
    link_last(segment, &store->failed_head, &store->failed_tail, moved.offset, moved.offset);
    BUMP(store->failed_count, 1);
    count_finished(segment, 1);
    if (moved.offset != offset)
        heap_free(segment, offset);
    notice_add(segment, NOTICE_SET_ASIDE, 0);
}

/* At the front, so that it is as little out of order as it can be. */
static void deliver_again(Segment *segment, uint64_t offset, bool failed)
{
    Store *store = store_of(segment);
    Record *record = record_at(segment, offset);
    BUMP(record->info, failed ? RECORD_FAILURE : 0);
    if ((record->info & RECORD_FAILURES) >= MAX_FAILURES * RECORD_FAILURE) {
        set_aside(segment, offset);
        return;
    }
    if (!store->head)
        SET(store->tail, offset);
    SET(record->next, store->head);
    SET(store->head, offset);
    BUMP(store->bytes, record->size);
    BUMP(store->count, 1);
}

static void settle_taken(Segment *segment, Seat *seat, uint32_t errand)
{
    uint64_t offset = seat->record;
    SET(seat->record, 0);
    BUMP(store_of(segment)->taken, -1);
    if (errand == ERRAND_GOTTEN) {
        BUMP(seat->owed, 1);
    } else if (errand == ERRAND_DONE || store_of(segment)->closed == STORE_DISCARDING) {
        count_finished(segment, 1);
    } else {
        deliver_again(segment, offset, errand == ERRAND_TAKING);
        return;
    }
    heap_free(segment, offset);
}

static int settle(Segment *segment, Seat *seat)
{
    uint32_t state = LOAD(seat->state), errand = state_group(state);
    if (!state_holds(state, LINE_ERRAND))
        return 0;
    for (uint64_t offset, most = store_of(segment)->extent / sizeof(Record); (offset = seat->record); most--) {
        if (segment->trouble || !most)
            return -EUCLEAN;
        const Record *record = record_at(segment, offset);
        if (errand == ERRAND_STAGING) {
            unstage(segment, seat, record->next, 1, record->size);
            BUMP(store_of(segment)->dropped, 1);
            heap_free(segment, offset);
        } else if (errand == ERRAND_PINNING) {
            SET(seat->record, 0);
            release(segment, offset);
        } else {
            settle_taken(segment, seat, errand);
        }
        guard_commit(segment);
        STEP("errand.settled");
    }
    return segment->trouble;
}

int store_settle(Segment *segment, Seat *seat)
{
    STEP("errand.ending");
    int result = LOAD(seat->record) ? GUARDED(settle(segment, seat)) : 0;
    if (!result) {
        STORE(seat->state, PHASE_IDLE);
        wake_waiters(segment);
    }
    return result;
}

static int settle_loose(Segment *segment, Seat *seat)
{
    uint32_t state = LOAD(seat->state);
    if (!(state & STATE_LOOSE) || state_phase(state) != PHASE_IN)
        return 0;
    int result = settle(segment, seat);
    if (!result)
        STORE(seat->state, STATE_LOOSE);
    return result ? result : 1;
}

/* For a live process that could not get the guard in time. It keeps the seat, and so what it owes. */
int store_settle_loose(Segment *segment, Seat *seat)
{
    int result = GUARDED(settle_loose(segment, seat));
    if (result > 0)
        wake_waiters(segment);
    return result;
}

/* Under the guard. */
int store_settle_dead(Segment *segment, Seat *seat)
{
    int result = settle(segment, seat);
    if (!result && seat->owed) {
        BUMP(store_of(segment)->forgiven, seat->owed);
        count_finished(segment, seat->owed);
        SET(seat->owed, 0);
        guard_commit(segment);
    }
    return result;
}

static int set_closed(Segment *segment, uint64_t closed)
{
    Store *store = store_of(segment);
    if (closed == STORE_DISCARDING && store->closed != STORE_DISCARDING)
        count_finished(segment, store->count);
    SET(store->closed, closed ? GREATER(closed, store->closed) : closed);
    return 0;
}

int store_shut_down(Segment *segment, bool discard)
{
    int result = GUARDED(set_closed(segment, discard ? STORE_DISCARDING : STORE_DRAINING));
    STEP("shutdown.closed");
    for (uint32_t line = LINE_GET; !result && line <= LINE_WATCH; line++)
        line_wake_all(segment, line);
    return result;
}

static uint64_t unlink_first_failed(Segment *segment)
{
    Store *store = store_of(segment);
    uint64_t offset = store->failed_head;
    Record *record = record_at(segment, offset);
    SET(store->failed_head, record->next);
    SET(record->info, record->info & ~(uint64_t)RECORD_LISTED);
    BUMP(store->failed_count, -1);
    return offset;
}

static int discard(Segment *segment, bool failed)
{
    Store *store = store_of(segment);
    const uint64_t *count = failed ? &store->failed_count : &store->count;
    if (*count > store->extent / sizeof(Record))
        return -EUCLEAN;
    for (int done = 0; done < DISCARD_BATCH && *count && !segment->trouble; done++) {
        release(segment, failed ? unlink_first_failed(segment) : unlink_first(segment));
        guard_commit(segment);
    }
    return *count > 0;
}

int store_discard(Segment *segment, bool failed) { return GUARDED(discard(segment, failed)); }

int store_discard_first_failed(Segment *segment)
{
    return GUARDED(store_of(segment)->failed_count ? (release(segment, unlink_first_failed(segment)), 0) : 0);
}

int store_give_back(Segment *segment) { return GUARDED(heap_give_back(segment)); }

/* For the sole user: a shutdown does not outlast its run. */
void store_reopen(Segment *segment)
{
    int more = store_of(segment)->closed == STORE_DISCARDING;
    while (more > 0)
        more = store_discard(segment, false);
    if (!more)
        GUARDED(set_closed(segment, STORE_OPEN));
    store_of(segment)->forgiven = 0;
}

/* A field of the Store as last committed. */
int store_read_word(Segment *segment, const uint64_t *word, uint64_t *value)
{
    return GUARDED((*value = *word, 0));
}

static void fill_slot(Segment *segment, int slot, uint64_t offset)
{
    Store *store = store_of(segment);
    uint64_t old = store->slot[slot];
    SET(store->slot[slot], offset);
    BUMP(store->slot_serial[slot], 1);
    if (old)
        release(segment, old);
}

/* Under the guard. Whoever feeds a queue may hold its gate and leave an error in the data slot: if it
 * dies, the queue is shut down with that error, so that no consumer waits for ever. */
void store_carry_out_will(Segment *segment)
{
    Store *store = store_of(segment);
    uint64_t will = store->slot[SLOT_DATA];
    if (segment->identity.kind != KIND_QUEUE || !will || store->closed)
        return;
    if (!store->slot[SLOT_ERROR]) {
        SET(store->slot[SLOT_DATA], 0);
        fill_slot(segment, SLOT_ERROR, will);
    }
    set_closed(segment, STORE_DRAINING);
    guard_commit(segment);
}

static int install(Segment *segment, Seat *seat, int slot, bool replace)
{
    uint64_t offset = seat->record;
    if (store_of(segment)->slot[slot] && !replace)
        return 0;
    unstage(segment, seat, 0, 1, record_at(segment, offset)->size);
    fill_slot(segment, slot, offset);
    return 1;
}

/* Moves the seat's one staged record into a slot. Those who have pinned the old one keep it. */
int store_install(Segment *segment, Seat *seat, int slot, bool replace)
{
    STEP("slot.installing");
    return GUARDED(install(segment, seat, slot, replace));
}

int store_clear_slot(Segment *segment, int slot)
{
    return GUARDED(store_of(segment)->slot[slot] ? (fill_slot(segment, slot, 0), 1) : 0);
}

/* Lets go of what the seat had pinned. */
static int pin(Segment *segment, Seat *seat, uint64_t offset, Payload *payload)
{
    uint64_t old = seat->record;
    errand_begin(seat, ERRAND_PINNING);
    SET(seat->record, offset);
    if (offset) {
        BUMP(record_at(segment, offset)->info, RECORD_REFERENCE);
        describe(segment, offset, payload);
    }
    if (old)
        release(segment, old);
    return offset != 0;
}

int store_pin_slot(Segment *segment, Seat *seat, int slot, Payload *payload, uint64_t *serial)
{
    Store *store = store_of(segment);
    return GUARDED((*serial = store->slot_serial[slot], pin(segment, seat, store->slot[slot], payload)));
}

static uint64_t next_failed(Segment *segment, uint64_t after)
{
    const Record *record = after ? record_at(segment, after) : NULL;
    /* Items leave from the front, so what follows one that has left is the front. */
    return record && record->info & RECORD_LISTED ? record->next : store_of(segment)->failed_head;
}

int store_pin_next_failed(Segment *segment, Seat *seat, Payload *payload)
{
    return GUARDED(pin(segment, seat, next_failed(segment, seat->record), payload));
}

static int scan(Segment *segment, uint64_t after, Payload *payloads, int capacity)
{
    int count = 0;
    if (store_of(segment)->count > store_of(segment)->extent / sizeof(Record))
        return -EUCLEAN;
    uint64_t offset = after ? record_at(segment, after)->next : store_of(segment)->head;
    for (; offset && count < capacity; offset = record_at(segment, offset)->next)
        describe(segment, offset, &payloads[count++]);
    return count;
}

int store_scan(Segment *segment, uint64_t after, Payload *payloads, int capacity)
{
    return GUARDED(scan(segment, after, payloads, capacity));
}
