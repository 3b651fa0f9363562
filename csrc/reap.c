/* Freeing what the dead held. A reaping may be cut short anywhere and run again by anyone. */
#include "gate.h"
#include "guard.h"
#include "signals.h"
#include "store.h"

#include <stdlib.h>

#define PASSING_PATROL_SHARE 200 /* patrols in passing take at most this fraction of the time */

void notice_add(Segment *segment, int what, uint32_t pid)
{
    Notice *notice = malloc(sizeof *notice);
    if (!notice)
        return;
    *notice = (Notice){.what = what, .pid = pid};
    do
        notice->next = LOAD(segment->notices);
    while (!CAS(segment->notices, notice->next, notice));
}

void notices_drop(Segment *segment)
{
    for (Notice *notice = SWAP(segment->notices, NULL), *next; notice; notice = next) {
        next = notice->next;
        free(notice);
    }
}

/* A life's death counts once, however often its reaping is run again. A job's has no life. */
static void mark_death(Segment *segment, const Seat *seat, uint64_t life, uint32_t pid, uint32_t group)
{
    Mark *mark = &segment->header->mark;
    uint64_t deaths = LOAD(mark->deaths), since = PEEK(seat->since);
    uint32_t index = seat_index(segment, seat);
    const Death *last = &mark->last[deaths % 2];
    if (life && last->life == life && last->seat == index && last->since == since && mark_stands(segment))
        return;
    Death *next = &mark->last[(deaths + 1) % 2];
    STORE(next->life, life);
    STORE(next->since, since);
    STORE(next->seat, index);
    STORE(next->pid, pid);
    STORE(next->group, group);
    STEP("reap.recorded");
    STORE(mark->deaths, deaths + 1);
}

/* For a live holder whose job died: its release will look like a death. */
int seat_mark_abandoned(Segment *segment, Seat *seat, uint32_t job)
{
    uint32_t state = LOAD(seat->state);
    int result = guard_enter(segment);
    if (result)
        return result;
    if (state & STATE_MARKS)
        mark_death(segment, seat, 0, job, state_group(state));
    POKE(seat->permit, PEEK(seat->permit) | PERMIT_SPOILED);
    return guard_leave(segment, 0);
}

/* The number of deaths so far, and the latest of them. */
uint64_t mark_read(Segment *segment, Death *death)
{
    Mark *mark = &segment->header->mark;
    uint64_t deaths;
    do {
        deaths = LOAD(mark->deaths);
        const Death *last = &mark->last[deaths % 2];
        *death = (Death){.since = LOAD(last->since), .pid = LOAD(last->pid), .group = LOAD(last->group)};
    } while (deaths != LOAD(mark->deaths));
    return deaths;
}

static int reap_guarded(Segment *segment, Seat *seat, uint64_t life)
{
    uint32_t state = LOAD(seat->state), line = state_line(state);
    bool held = state_phase(state) == PHASE_IN;
    if (held && state & STATE_MARKS)
        mark_death(segment, seat, life, PEEK(seat->pid), state_group(state));
    if (held && segment->identity.kind == KIND_CRITICAL_SECTION)
        segment->header->note[0] = 0;
    STEP("reap.marked");
    permits_reclaim(segment, seat, held);
    if (state_holds(state, LINE_GATE))
        store_carry_out_will(segment);
    if (state_holds(state, LINE_PARTY))
        barrier_break(segment, LOAD(seat->record));
    if (state_holds(state, LINE_ERRAND) && state_group(state) == ERRAND_TAKING && seat->record && !(state & STATE_LOOSE))
        notice_add(segment, NOTICE_TAKER_DIED, PEEK(seat->pid));
    int result = store_settle_dead(segment, seat);
    if (result)
        return result;
    condition_pass_on(segment, seat);
    STEP("reap.settled");
    STORE(seat->ticket, 0);
    STORE(seat->record, 0);
    STORE(seat->state, PHASE_IDLE);
    if (held && line <= LINE_SIDE_GATE) {
        ADD(segment->header->recoveries, 1);
        notice_add(segment, NOTICE_HOLDER_DIED, PEEK(seat->pid));
    }
    STEP("reap.released");
    STORE(seat->pid_namespace, 0);
    STORE(seat->life, 0);
    return 1;
}

int seat_reap(Segment *segment, Seat *seat, uint64_t life)
{
    int result = guard_enter(segment);
    if (result)
        return result;
    result = guard_leave(segment, LOAD(seat->life) == life ? reap_guarded(segment, seat, life) : 0);
    for (uint32_t line = 0; result > 0 && line < LINE_COUNT; line++)
        line_wake(segment, line);
    return result;
}

int seat_reap_if_dead(Segment *segment, Seat *seat)
{
    uint64_t life = LOAD(seat->life);
    return life && life_has_ended(segment, life, LOAD(seat->pid_namespace)) ? seat_reap(segment, seat, life) : 0;
}

static bool is_suspect(const Seat *seat, uint64_t now)
{
    uint64_t ticket = PEEK(seat->ticket);
    return PEEK(seat->state) != PHASE_IDLE || PEEK(seat->owed) ||
           (ticket && ((ticket & TICKET_STATUS) != TICKET_WAITING || !seat_is_present(seat, now)));
}

int seats_patrol(Segment *segment, Patrol patrol)
{
    uint64_t now = clock_now(), known_alive = segment->life;
    int reaped = 0, trouble = 0;
    /* A death inside the guard may hide an item from those who only peek. */
    if (LOAD(segment->header->guard.undo_count) && !guard_enter(segment))
        guard_leave(segment, 0);
    heap_end_stream(segment, now);
    FOR_EACH_SEAT(seat, segment) {
        uint64_t life = LOAD(seat->life);
        /* Only damage leaves a hold in a vacant seat. If the look was out of date, an idle seat is reaped. */
        if (!life && PEEK(seat->state) != PHASE_IDLE && CAS(seat->life, 0, LIFE_ORPHAN))
            life = LIFE_ORPHAN;
        if (!life || (patrol != PATROL_EVERYONE && !is_suspect(seat, now)))
            continue;
        if (life == known_alive || !life_has_ended(segment, life, LOAD(seat->pid_namespace))) {
            if (PEEK(seat->state) > STATE_LOOSE && PEEK(seat->state) & STATE_LOOSE)
                reaped += store_settle_loose(segment, seat) > 0;
            known_alive = life;
            if (patrol == PATROL_BLOCKERS && state_holds(PEEK(seat->state), LINE_GATE))
                break;
            continue;
        }
        STEP("reap.probed");
        int result = seat_reap(segment, seat, life);
        reaped += result > 0;
        if (result < 0 && (trouble = result) == -EBUSY)
            break;
    }
    return reaped ? reaped : trouble;
}

/* For those who need not wait: the dead would go unnoticed for as long as nobody did. */
void seats_patrol_in_passing(Segment *segment, uint64_t now)
{
    uint64_t start = read_clock(CLOCK_THREAD_CPUTIME_ID); /* losing the CPU must not put the next one off */
    seats_patrol(segment, PATROL_HOLDERS);
    uint64_t pause = (read_clock(CLOCK_THREAD_CPUTIME_ID) - start) * PASSING_PATROL_SHARE;
    segment->patrol_at = now + LESSER(GREATER(pause, MILLISECOND), SECOND);
}
