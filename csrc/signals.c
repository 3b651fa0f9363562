#include "signals.h"

static bool word_has_changed(Waiter *waiter) { return LOAD(*waiter->word) != waiter->value; }

Waiter word_waiter(Segment *segment, Seat *seat, const uint64_t *word, uint64_t seen)
{
    return (Waiter){.segment = segment, .seat = seat, .want = state_of(LINE_WATCH, 0),
                    .attempt = word_has_changed, .word = word, .value = seen};
}

static bool word_is_zero(Waiter *waiter) { return !LOAD(*waiter->word); }

Waiter zero_waiter(Segment *segment, Seat *seat, const uint64_t *word)
{
    Waiter waiter = word_waiter(segment, seat, word, 0);
    waiter.attempt = word_is_zero;
    return waiter;
}

static bool is_notified(Waiter *waiter) { return LOAD(waiter->seat->ticket) & TICKET_STATUS; }

Waiter condition_waiter(Segment *segment, Seat *seat)
{
    return (Waiter){.segment = segment, .seat = seat, .want = state_of(LINE_CONDITION, 0), .attempt = is_notified};
}

/* The seat's ticket if it is in the condition's line, else 0. */
static uint64_t condition_ticket(const Seat *seat)
{
    uint64_t ticket = LOAD(seat->ticket);
    return state_line(PEEK(seat->want)) == LINE_CONDITION ? ticket : 0;
}

/* Notifies the oldest waiter with a ticket up to `limit`, if there is one. */
static bool notify_one(Segment *segment, uint64_t limit)
{
    for (;;) {
        Seat *oldest = NULL;
        uint64_t least = limit + 1;
        FOR_EACH_SEAT(seat, segment) {
            uint64_t ticket = condition_ticket(seat);
            if (ticket && !(ticket & TICKET_STATUS) && ticket < least) {
                oldest = seat;
                least = ticket;
            }
        }
        if (!oldest)
            return false;
        STEP("notify.chosen");
        RAISE_TO(oldest->record, limit); /* one who passes an older notice on must not lower it */
        if (CAS(oldest->ticket, least, least | TICKET_CALLED)) {
            STEP("notify.called");
            seat_ring(oldest, clock_now());
            return true;
        }
    }
}

void condition_notify(Segment *segment, uint64_t count)
{
    if (count != NOTIFY_ALL) {
        for (uint64_t limit = LOAD(segment->header->tickets) << 2; count && notify_one(segment, limit);)
            count--;
        return;
    }
    uint64_t now = clock_now();
    FOR_EACH_SEAT(seat, segment) {
        uint64_t ticket = condition_ticket(seat);
        if (ticket && !(ticket & TICKET_STATUS) && CAS(seat->ticket, ticket, ticket | TICKET_SPENT))
            seat_ring(seat, now);
    }
}

bool condition_stop_waiting(Waiter *waiter)
{
    if (CAS(waiter->seat->ticket, waiter->ticket, waiter->ticket | TICKET_SPENT))
        return false;
    CAS(waiter->seat->ticket, waiter->ticket | TICKET_CALLED, waiter->ticket | TICKET_WOKEN);
    STEP("notify.woken");
    return true;
}

/* Only to one who was waiting when the notice was given. Cut short, it wakes one too many. */
void condition_pass_on(Segment *segment, Seat *seat)
{
    uint64_t ticket = condition_ticket(seat), number = ticket & ~(uint64_t)TICKET_STATUS;
    if (ticket && ticket == number && CAS(seat->ticket, ticket, number | TICKET_SPENT))
        return;
    ticket = condition_ticket(seat);
    if (ticket & TICKET_CALLED) { /* CALLED or WOKEN */
        notify_one(segment, LOAD(seat->record));
        CAS(seat->ticket, ticket, number | TICKET_SPENT);
    }
}

/* A stopped waiter still wakes when it continues, but does not keep the notice from the others. */
void condition_pass_over_absent(Segment *segment, uint64_t now)
{
    FOR_EACH_SEAT(seat, segment) {
        uint64_t ticket = condition_ticket(seat);
        if ((ticket & TICKET_STATUS) == TICKET_CALLED && !seat_is_present(seat, now)) {
            notify_one(segment, LOAD(seat->record));
            CAS(seat->ticket, ticket, ticket - TICKET_CALLED + TICKET_SPENT);
        }
    }
}

/* Generations count from 1 in the seats, where 0 means none. */
static uint64_t generation_of(uint64_t word) { return (word >> BARRIER_SHIFT) + 1; }

static bool barrier_change(Segment *segment, uint64_t from, uint64_t to)
{
    if (!CAS(segment->header->barrier, from, to))
        return false;
    STEP("barrier.changed");
    line_wake(segment, LINE_WATCH);
    return true;
}

/* The seat says so before the count does: a death between the two breaks the barrier, not the count. */
int barrier_arrive(Segment *segment, Seat *seat, uint64_t *seen)
{
    for (;;) {
        uint64_t word = *seen = LOAD(segment->header->barrier);
        if (word & BARRIER_BROKEN || (word & BARRIER_ARRIVALS) >= segment->identity.size) {
            barrier_depart(seat);
            return word & BARRIER_BROKEN ? -EPIPE : -EAGAIN;
        }
        POKE(seat->since, clock_now());
        STORE(seat->broken_in, 0);
        STORE(seat->record, generation_of(word));
        STORE(seat->state, state_of(LINE_PARTY, 0) | PHASE_IN);
        STEP("barrier.arriving");
        if (CAS(segment->header->barrier, word, word + 1)) {
            STEP("barrier.arrived");
            return (int)(word & BARRIER_ARRIVALS);
        }
    }
}

BarrierOutcome barrier_outcome(Segment *segment, const Seat *seat)
{
    uint64_t word = LOAD(segment->header->barrier), generation = LOAD(seat->record);
    if (generation_of(word) == generation)
        return word & BARRIER_BROKEN ? BARRIER_FAILED : BARRIER_WAITING;
    return LOAD(seat->broken_in) == generation ? BARRIER_FAILED : BARRIER_PASSED;
}

static bool barrier_is_decided(Waiter *waiter)
{
    return barrier_outcome(waiter->segment, waiter->seat) != BARRIER_WAITING;
}

Waiter barrier_waiter(Segment *segment, Seat *seat)
{
    return (Waiter){.segment = segment, .seat = seat, .want = state_of(LINE_WATCH, 0), .attempt = barrier_is_decided};
}

void barrier_release(Segment *segment, const Seat *seat)
{
    uint64_t generation = LOAD(seat->record);
    barrier_change(segment, (generation - 1) << BARRIER_SHIFT | segment->identity.size, generation << BARRIER_SHIFT);
}

/* Too late once the barrier is full: the party has been counted on. */
void barrier_withdraw(Segment *segment, const Seat *seat)
{
    uint64_t word;
    do
        word = LOAD(segment->header->barrier);
    while (generation_of(word) == LOAD(seat->record) && !(word & BARRIER_BROKEN) &&
           (word & BARRIER_ARRIVALS) < segment->identity.size && !barrier_change(segment, word, word - 1));
}

void barrier_depart(Seat *seat)
{
    STORE(seat->state, PHASE_IDLE);
    STORE(seat->record, 0);
}

void barrier_break(Segment *segment, uint64_t generation)
{
    uint64_t word;
    do
        word = LOAD(segment->header->barrier);
    while ((generation == ANY_GENERATION || generation == generation_of(word)) && !(word & BARRIER_BROKEN) &&
           !barrier_change(segment, word, word | BARRIER_BROKEN));
}

/* A party may sleep through many generations, so each is told in its own seat that its one broke. */
void barrier_reset(Segment *segment)
{
    uint64_t word;
    while (!((word = LOAD(segment->header->barrier)) & BARRIER_BROKEN)) {
        if (!(word & BARRIER_ARRIVALS))
            return;
        barrier_break(segment, generation_of(word));
    }
    FOR_EACH_SEAT(seat, segment)
        if (LOAD(seat->record) == generation_of(word))
            RAISE_TO(seat->broken_in, generation_of(word));
    STEP("barrier.resetting");
    barrier_change(segment, word, generation_of(word) << BARRIER_SHIFT);
}
