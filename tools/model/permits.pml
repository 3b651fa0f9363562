/* permit_take, permit_return and permits_reclaim: two permits, for endless rounds.
 * Process i sits in seat i, and once a dead one is reaped a new process may take the seat.
 *
 * NO_PERMIT_CAS    exclusion  a permit is taken by a plain store
 * NO_OWNER_CHECK   exclusion  the reaper frees the permit that the seat last aimed at, whoever has it
 * NO_GUARD         exclusion  two may reap at once
 * NO_TRYING_FIRST  progress   the seat is IDLE while it takes the permit
 * NO_TRYING_LAST   progress   the seat is IDLE while it returns the permit
 * NO_RECLAIM_FIRST progress   the reaper clears the seat before the permits
 * NO_MARK          marking    a dead holder's permit comes back clean
 * NO_CARRYING      marking    taking a permit wipes its mark before the taker has been told
 * NO_SPOILING      marking    a permit whose job died, or whose mark nobody saw, is returned clean
 * NO_SPOILED_DEATH marking    so is one whose holder dies while returning it
 */
#include "common.h"

#define PERMITS 2
#define IDLE 0
#define TRYING 1
#define IN 2

mtype = { Load, Announce, Take, Confirm, BackOut, Inside, Return, Finish, Patrol, Reclaim, Free, Clear, Gone };

byte phase[N];
byte owner[PERMITS] = NOBODY;
bit abandoned[PERMITS];
bit spoiled[N];
byte guard = NOBODY;
#ifdef NO_OWNER_CHECK
byte aim[N];
#define IS_VICTIMS (aim[victim] == index)
#else
#define IS_VICTIMS (owner[index] == victim)
#endif
/* For the checks. */
byte user[PERMITS] = NOBODY;
bit torn[PERMITS];

#define IS_LIVE(i) (i != NOBODY && fate[i % N] != DEAD)
#define IS_SUSPECT(i) (fate[i] == DEAD && phase[i] != IDLE)
#define EXCUSED (IS_LIVE(guard) || (IS_LIVE(owner[0]) && IS_LIVE(owner[1])))
#ifdef NO_GUARD
#define GUARD_IS_FREE true
#else
#define GUARD_IS_FREE (!IS_LIVE(guard))
#endif

inline go(step) { at = step; index = 0; marked = 0; victim = 0 }
#define NEXT_PERMIT(step, finish) if :: index + 1 < PERMITS -> index++; at = step :: else -> finish fi
inline end_reaping() { guard = NOBODY; go(Load) }

inline begin_reaping(i) {
    guard = me; victim = i; marked = phase[i] == IN;
#ifndef NO_SPOILED_DEATH
    marked = marked || spoiled[i];
#endif
#ifdef NO_RECLAIM_FIRST
    at = Clear
#else
    at = Reclaim
#endif
}

inline reclaim_next() {
#ifdef NO_RECLAIM_FIRST
    NEXT_PERMIT(Reclaim, end_reaping())
#else
    NEXT_PERMIT(Reclaim, at = Clear)
#endif
}

inline fail(how) {
    WHEN(how == DEAD && at == Inside, user[index] = NOBODY; torn[index] = 1);
    fate[me] = how; retries = 0; go(Gone)
}

active [N] proctype process() {
    mtype at = Load;
    byte index, victim;
    bit marked;
end:
    do
    /* permit_take */
    :: d_step { at == Load ->
        if
        :: owner[index] == NOBODY -> marked = abandoned[index]; at = Announce
        :: else -> NEXT_PERMIT(Load, go(Patrol))
        fi }
    :: d_step { at == Announce ->
#ifdef NO_OWNER_CHECK
        aim[me] = index;
#endif
        spoiled[me] = 0;
#ifndef NO_TRYING_FIRST
        phase[me] = TRYING;
#endif
        at = Take }
    :: d_step { at == Take ->
        if
#ifdef NO_PERMIT_CAS
        :: abandoned[index] == marked ->
#else
        :: owner[index] == NOBODY && abandoned[index] == marked ->
#endif
            owner[index] = me;
#ifdef NO_CARRYING
            abandoned[index] = 0;
#endif
            at = Confirm
        :: else -> marked = 0; at = BackOut
        fi }
    :: d_step { at == BackOut -> retry(false); phase[me] = IDLE; at = Load }
    :: d_step { at == Confirm ->
        CHECK(exclusion, user[index] == NOBODY);
        CHECK(marking, marked || !torn[index]);
        phase[me] = IN; user[index] = me; torn[index] = 0; marked = 0; retries = 0; at = Inside }

    /* seat_mark_abandoned and spoil_unseen_permit: a live holder leaves the work torn. */
    :: d_step { at == Inside -> spoiled[me] = 1; torn[index] = 1 }

    /* permit_return */
    :: d_step { at == Inside ->
#ifdef NO_TRYING_LAST
        phase[me] = IDLE;
#else
        phase[me] = TRYING;
#endif
        user[index] = NOBODY; at = Return }
    :: d_step { at == Return ->
#ifdef NO_SPOILING
        spoiled[me] = 0;
#endif
        /* The C leaves the bit until the next take, but nothing reads it before then. */
        owner[index] = NOBODY; abandoned[index] = spoiled[me]; spoiled[me] = 0; go(Finish) }
    :: d_step { at == Finish -> phase[me] = IDLE; at = Load }

    /* seats_patrol, in passing or after a failure, and reap_guarded */
    :: d_step { at == Load && !index && !ON_ITS_OWN -> at = Patrol }
    :: d_step { at == Patrol && GUARD_IS_FREE && IS_SUSPECT(NEXT) -> retry(false); begin_reaping(NEXT) }
    :: d_step { at == Patrol && GUARD_IS_FREE && IS_SUSPECT(PREVIOUS) -> retry(false); begin_reaping(PREVIOUS) }
    :: d_step { at == Patrol && !(GUARD_IS_FREE && ANY(IS_SUSPECT)) -> retry(EXCUSED); at = Load }
    :: d_step { at == Reclaim ->
        if
        :: IS_VICTIMS -> at = Free
        :: else -> reclaim_next()
        fi }
    :: d_step { at == Free ->
        owner[index] = NOBODY;
#ifndef NO_MARK
        abandoned[index] = abandoned[index] || marked;
#endif
        reclaim_next() }
    :: d_step { at == Clear ->
        phase[victim] = IDLE;
#ifdef NO_RECLAIM_FIRST
        at = Reclaim
#else
        end_reaping()
#endif
        }

    :: d_step { at != Gone -> fail(DEAD) }
    :: d_step { at != Gone -> fail(STOPPED) }
    /* A seat is vacant once its reaper, or the reaper of one that died idle, has finished. */
    :: d_step { fate[me] == DEAD && phase[me] == IDLE && GUARD_IS_FREE && owner[0] != me && owner[1] != me ->
        WHEN(guard == me, guard = NOBODY);
        fate[me] = RUNNING; spoiled[me] = 0; retries = 0; at = Load }
    od
}
