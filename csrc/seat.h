/* Seats are the truth: every hold and every wait is one seat, and totals are derived from them. */
#pragma once
#include "segment.h"

static inline uint32_t state_of(uint32_t line, uint32_t group)
{
    return group << STATE_GROUP_SHIFT | line << STATE_LINE_SHIFT;
}

static inline uint32_t state_phase(uint32_t state) { return state & PHASE_MASK; }
static inline uint32_t state_line(uint32_t state) { return state >> STATE_LINE_SHIFT & 15; }
static inline uint32_t state_group(uint32_t state) { return state >> STATE_GROUP_SHIFT; }

static inline bool state_holds(uint32_t state, uint32_t line)
{
    return state_phase(state) == PHASE_IN && state_line(state) == line;
}

static inline uint32_t seats_used(const Segment *segment)
{
    uint32_t used = LOAD(segment->header->seats_used);
    return LESSER(used, MAX_SEATS);
}

static inline uint32_t seat_index(const Segment *segment, const Seat *seat)
{
    return (uint32_t)(seat - segment->seats);
}

#define FOR_EACH_SEAT(seat, segment) \
    for (Seat *seat = (segment)->seats, *end_ = seat + seats_used(segment); seat < end_; seat++)

static inline bool mark_stands(const Segment *segment)
{
    return LOAD(segment->header->mark.repaired) < LOAD(segment->header->mark.deaths);
}

/* seat.c */
int seat_claim(Segment *segment, Seat **claimed);
void seat_give_back(Segment *segment, Seat *seat);

/* reap.c */
typedef enum {
    PATROL_BLOCKERS, /* holders, up to the first live one that shuts everybody else out anyway */
    PATROL_HOLDERS,  /* every holder, and waiters that are overdue or owe a notice */
    PATROL_EVERYONE
} Patrol;

/* 1 if this call reaped it. The caller knows that `life` has ended. */
int seat_reap(Segment *segment, Seat *seat, uint64_t life);
int seat_reap_if_dead(Segment *segment, Seat *seat);
/* How many it reaped, or EBUSY if a dead one is left. */
int seats_patrol(Segment *segment, Patrol patrol);
void seats_patrol_in_passing(Segment *segment, uint64_t now);
int seat_mark_abandoned(Segment *segment, Seat *seat, uint32_t job);
uint64_t mark_read(Segment *segment, Death *death);
void notice_add(Segment *segment, int what, uint32_t pid);
void notices_drop(Segment *segment);
