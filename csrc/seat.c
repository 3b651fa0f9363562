/* Handing out seats. The table grows only when the dead have none left to give back. */
#include "seat.h"
#include "guard.h"

static Seat *claim_vacant(Segment *segment, uint32_t backed)
{
    for (uint32_t index = 0; index < backed; index++) {
        Seat *seat = &segment->seats[index];
        uint64_t life = PEEK(seat->life);
        if (life == segment->life && CAS(seat->state, STATE_LOOSE, PHASE_IDLE))
            return seat;
        if (life)
            continue;
        RAISE_TO(segment->header->seats_used, index + 1);
        if (CAS(seat->life, 0, segment->life))
            return seat;
    }
    return NULL;
}

static int grow(Segment *segment, uint32_t backed)
{
    uint32_t wanted = LESSER(2 * backed + 8, MAX_SEATS);
    int fd = segment_descriptor(segment);
    uint64_t start = identity_seats_offset(&segment->identity);
    int result = fd < 0 ? fd : file_allocate(fd, start, wanted * sizeof(Seat));
    STEP("seat.grown");
    if (!result)
        RAISE_TO(segment->header->seats_backed, wanted);
    return result;
}

int seat_claim(Segment *segment, Seat **claimed)
{
    for (;;) {
        uint32_t backed = LOAD(segment->header->seats_backed);
        backed = LESSER(backed, MAX_SEATS);
        Seat *seat = claim_vacant(segment, backed);
        if (seat) {
            STEP("seat.claimed");
            POKE(seat->pid, process.pid);
            POKE(seat->pid_namespace, process.pid_namespace);
            *claimed = seat;
            return 0;
        }
        if (seats_patrol(segment, PATROL_EVERYONE) > 0)
            continue;
        int result = backed == MAX_SEATS ? -EUSERS : grow(segment, backed);
        if (result)
            return result;
    }
}

/* Another's task_done may have paid a debt in a change that is yet to be undone. Only the guard tells. */
static bool may_owe(Segment *segment, const Seat *seat)
{
    if (segment->identity.kind != KIND_QUEUE)
        return LOAD(seat->owed);
    return guard_enter(segment) || guard_leave(segment, LOAD(seat->owed) != 0);
}

/* The seat holds nothing and waits for nothing. A debt is forgiven when the orphan is reaped. */
void seat_give_back(Segment *segment, Seat *seat)
{
    uint64_t life = may_owe(segment, seat) ? LIFE_ORPHAN : 0;
    STORE(seat->pid_namespace, 0);
    STORE(seat->life, life);
}
