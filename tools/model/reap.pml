/* seat.c and reap.c: claiming seats, reaping them, and the abandoned mark, for endless rounds. Three
 * processes share two seats, so seats change hands under a slow reaper. The gate and the guard are
 * one step each, which is what gate.pml and guard.pml show them to be.
 *
 * NO_CLAIM_CAS    exclusion  a seat is claimed by a plain store
 * NO_ORPHAN_CAS   marking    a seat that looked vacant is orphaned by a plain store
 * NO_LIFE_PROBE   marking    a stopped process counts as dead
 * NO_SECOND_LOOK  exclusion  the reaper does not check, under the guard, that the seat is still the dead one's
 * NO_REAP_GUARD   exclusion  two may reap at once
 * NO_LIFE_LAST    exclusion  the seat is vacated before its state is cleared
 * NO_VACATING     progress   the dead keep their seats
 * NO_MARK_FIRST   marking    the hold is passed on before the death is counted
 * NO_RECORD_FIRST marking    the death is counted before its record is written
 * NO_DEATHS_SEEN  marking    mark_repaired clears deaths that its caller has not seen
 * NO_WILL_FIRST   marking    the hold is passed on before the holder's will is carried out
 * NO_WILL_COMMIT  marking    the will is committed only as the reaper leaves the guard
 */
#include "common.h"

#define SEATS 2
#define MEMBER 1
#define ALONE 2
#define ORPHAN (N + 1) /* a life that has always ended, and the only one that comes back */

mtype = { Start, Claim, Inside, Probe, Orphan, Guard, Examine, Record, Count, Will, Commit, Release, Vacate, Unguard, Gone };

byte life[SEATS] = NOBODY, state[SEATS];
byte guard = NOBODY;
byte deaths, repaired, last[2] = NOBODY;
/* Every holder is taken to have left a will. Unlike the rest, carrying it out goes through the undo log. */
bit shut, uncommitted;
/* For the checks: who holds what, and as sets of bits, who died holding and whose work was mended. */
byte holds[N], died, mended;

#define BIT(i) (1 << (i))
#define MARK_STANDS (repaired < deaths)
#define IS_LIVE(i) (i < N && fate[i % N] != DEAD)
#define BLOCKS(i, want) (i != mine && state[i] && (state[i] == ALONE || want == ALONE))
#define ADMITS(want) (!BLOCKS(0, want) && !BLOCKS(1, want))
#define RIVAL_HOLDS(i) (i != me && holds[i] && (holds[i] == ALONE || holds[me] == ALONE))
#define LIVE_HOLDER(i) (holds[i] != 0)
#define EXCUSED (IS_LIVE(guard) || ANY(LIVE_HOLDER) || (mine == SEATS && IS_LIVE(life[0]) && IS_LIVE(life[1])))
#ifdef NO_LIFE_PROBE
#define HAS_ENDED(i) (fate[i] != RUNNING)
#else
#define HAS_ENDED(i) (fate[i] == DEAD)
#endif
#ifdef NO_REAP_GUARD
#define GUARD_IS_FREE true
#else
#define GUARD_IS_FREE (!IS_LIVE(guard))
#endif

/* The order of reap_guarded's stores. */
#if defined(NO_MARK_FIRST)
#define FIRST_STORE Release
#define AFTER_RELEASE (held -> Record : Vacate)
#define AFTER_RECORD Count
#define AFTER_COUNT Will
#define AFTER_WILL Vacate
#elif defined(NO_RECORD_FIRST)
#define FIRST_STORE (held -> Count : (state[seat] -> Will : Release))
#define AFTER_COUNT Record
#define AFTER_RECORD Will
#define AFTER_WILL Release
#define AFTER_RELEASE Vacate
#elif defined(NO_WILL_FIRST)
#define FIRST_STORE (held -> Record : Release)
#define AFTER_RECORD Count
#define AFTER_COUNT Release
#define AFTER_RELEASE (held -> Will : Vacate)
#define AFTER_WILL Vacate
#else
#define FIRST_STORE (held -> Record : (state[seat] -> Will : Release))
#define AFTER_RECORD Count
#define AFTER_COUNT Will
#define AFTER_WILL Release
#define AFTER_RELEASE Vacate
#endif

inline see_deaths() {
    CHECK(marking, !MARK_STANDS || (last[deaths % 2] != NOBODY && died & BIT(last[deaths % 2])));
    deaths_seen = deaths; knows = died
}

inline enter(want) {
    state[mine] = want; holds[me] = want; retries = 0;
    CHECK(exclusion, !ANY(RIVAL_HOLDS));
    CHECK(marking, want != ALONE || died == mended || MARK_STANDS);
    CHECK(marking, want != ALONE || !died || shut);
    see_deaths(); at = Inside
}

inline probe_from(start) {
    seat = start; suspect = 0; held = 0; count = 0;
    if
    :: seat < SEATS -> at = Probe
    :: else -> seat = 0; at = (holds[me] -> Inside : Start)
    fi
}

inline fail(how) {
    WHEN(how == DEAD && holds[me], died = died | BIT(me); holds[me] = 0);
    fate[me] = how; retries = 0; probe_from(SEATS); mine = SEATS; deaths_seen = 0; knows = 0; at = Gone
}

active [N] proctype process() {
    mtype at = Start;
    byte mine = SEATS, seat, suspect, count, deaths_seen, knows;
    bit held;
end:
    do
    /* seat_claim and seat_give_back */
    :: d_step { at == Start && mine == SEATS ->
        if
        :: life[0] == NOBODY -> at = Claim
        :: life[0] != NOBODY && life[1] == NOBODY -> seat = 1; at = Claim
        :: else -> retry(EXCUSED); probe_from(0)
        fi }
    :: d_step { at == Claim ->
#ifndef NO_CLAIM_CAS
        WHEN(life[seat] == NOBODY, life[seat] = me; mine = seat);
#else
        life[seat] = me; mine = seat;
#endif
        seat = 0; at = Start }
    :: d_step { at == Start && mine < SEATS && !ON_ITS_OWN -> life[mine] = NOBODY; mine = SEATS }
    :: d_step { at == Start && mine < SEATS && !ON_ITS_OWN -> life[mine] = ORPHAN; mine = SEATS }

    :: d_step { at == Start && mine < SEATS && ADMITS(MEMBER) -> enter(MEMBER) }
    :: d_step { at == Start && mine < SEATS && ADMITS(ALONE) -> enter(ALONE) }
    :: d_step { at == Start && mine < SEATS && !ADMITS(ALONE) -> retry(EXCUSED); probe_from(0) }

    /* A holder may patrol, read `abandoned`, call mark_repaired, or leave. */
    :: d_step { at == Inside -> probe_from(0) }
    :: d_step { at == Inside -> see_deaths() }
    :: d_step { at == Inside && repaired < deaths_seen ->
#ifdef NO_DEATHS_SEEN
        repaired = deaths;
#else
        repaired = deaths_seen;
#endif
        mended = mended | knows }
    :: d_step { at == Inside -> state[mine] = 0; holds[me] = 0; deaths_seen = 0; knows = 0; at = Start }

    /* seats_patrol and seat_reap */
    :: d_step { at == Probe ->
        if
        :: life[seat] == ORPHAN || (life[seat] < N && HAS_ENDED(life[seat] % N)) -> suspect = life[seat]; at = Guard
        :: else -> probe_from(seat + 1)
        fi }
    /* The seat was claimed between the looks at its life and at its state, and so seems damaged. */
    :: d_step { at == Probe && life[seat] == NOBODY && !ON_ITS_OWN -> at = Orphan }
    :: d_step { at == Orphan ->
        if
#ifdef NO_ORPHAN_CAS
        :: true ->
#else
        :: life[seat] == NOBODY ->
#endif
            life[seat] = ORPHAN; suspect = ORPHAN; at = Guard
        :: else -> probe_from(seat + 1)
        fi }
    :: d_step { at == Guard ->
        if
        :: GUARD_IS_FREE -> WHEN(uncommitted && !IS_LIVE(guard), shut = 0; uncommitted = 0); guard = me; at = Examine
        :: else -> probe_from(SEATS)
        fi }

    /* reap_guarded, mark_death and store_carry_out_will */
    :: d_step { at == Examine ->
        if
#ifndef NO_SECOND_LOOK
        :: life[seat] != suspect -> at = Unguard
#else
        :: false
#endif
        :: else ->
            held = state[seat] && !(last[deaths % 2] == suspect && MARK_STANDS);
            count = deaths + 1; at = FIRST_STORE
        fi }
    :: d_step { at == Record -> last[count % 2] = suspect; at = AFTER_RECORD }
    :: d_step { at == Count -> deaths = count; at = AFTER_COUNT }
    :: d_step { at == Will -> WHEN(!shut, shut = 1; uncommitted = 1); at = Commit }
    :: d_step { at == Commit ->
#ifndef NO_WILL_COMMIT
        uncommitted = 0;
#endif
        at = AFTER_WILL }
#ifdef NO_LIFE_LAST
    :: d_step { at == Release -> life[seat] = NOBODY; at = Vacate }
    :: d_step { at == Vacate -> state[seat] = 0; at = Unguard }
#else
    :: d_step { at == Release -> state[seat] = 0; at = AFTER_RELEASE }
    :: d_step { at == Vacate ->
#ifndef NO_VACATING
        life[seat] = NOBODY;
#endif
        at = Unguard }
#endif
    :: d_step { at == Unguard -> uncommitted = 0; guard = NOBODY; probe_from(seat + 1) }

    :: d_step { at != Gone -> fail(DEAD) }
    :: d_step { at != Gone -> fail(STOPPED) }
    od
}
