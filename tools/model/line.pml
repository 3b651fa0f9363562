/* park.c: the line, presence and the bell, for endless rounds. The gate is one step. Any wait may be
 * given up, and any nap may end early. A turn is due at once, unless the set-up says otherwise.
 *
 * WITH_ONE_AT_A_TIME  Three who stand alone, and no faults. No nap may have to run out.
 * NO_LISTEN_FIRST  waking    the first waiter tries the gate before it listens
 * NO_BELL_CAS      waking    going to sleep overwrites a bell that has rung
 * NO_FUTEX_CHECK   waking    the sleep does not compare the bell
 * NO_TELLING       waking    nobody rings the waiter that has become first
 *
 * WITH_A_GROUP  The same, but processes 0 and 1 are members of one group.
 * NO_LAST_WAKE     waking    a called member that gives up wakes nobody
 *
 * WITH_PATIENCE  That group again, with no faults, and nobody gives up. Process 2 must get its turn.
 * NO_CLOSING       turns     newcomers ignore the line
 * NO_QUEUEING      turns     every waiter tries the gate, first or not
 *
 * WITH_A_MILLISECOND  Three who stand alone, no faults, and nobody gives up. While process 2 is first and its
 *                     turn is not yet due, the line stays open, and it need neither listen nor try.
 * NO_SHORT_NAP     waking    a waiter that holds back takes its usual nap
 * NO_OWN_CLOSING   turns     a look leaves the line open, for the newcomers' clocks to close
 *
 * WITH_FAULTS  That group again, for one round each. Anyone may die, stop, or be late.
 * NO_NAP_LIMIT     progress  a sleep lasts until the bell rings
 * NO_ABSENCE       progress  a late waiter keeps its place
 * NO_PATROL        progress  the first waiter does not look for the dead
 *
 * WITH_A_CALL  The same faults, from where process 0 has just been served and is about to call its group.
 * NO_CALL_EXPIRY   progress  the gate is held back for a called member, however late
 */
#include "common.h"

#ifdef WITH_A_MILLISECOND
#define WITH_ONE_AT_A_TIME
#define WITH_PATIENCE
#define TURN_IS_DUE (!early || ticket[WATCHED] != 1)
#define LOSS_COUNTS (!early && ticket[WATCHED] == 1)
#else
#define TURN_IS_DUE true
#define LOSS_COUNTS true
#endif

#ifdef WITH_A_CALL
#define WITH_FAULTS
#define FIRST_STEP (me == 0 -> Call : (me == 1 -> Enqueue : Start))
#define HELD_AT_FIRST 1
#else
#define FIRST_STEP Start
#define HELD_AT_FIRST 0
#endif

#define AWAKE 0
#define ASLEEP 1
#define RUNG 2
#define WATCHED 2      /* the process whose turns are counted */
#define MOST_LOSSES 8  /* looks at which it finds that it has been overtaken, in one wait */
#define MOST_NAPS 2    /* that all sleep through, one after another */

mtype = { Start, Arrive, Enqueue, Look, Survey, Tell, Close, Answer, Uncall, Listen, Try, Patrol, Doze, Sleep, Asleep,
          Leave, Call, Unlisten, Left, Inside, Wake, Ring, Gone };

/* Only the order of tickets matters, so they are renumbered from 1 whenever one leaves. */
byte ticket[N], bell[N];
bit called[N], present[N], in_kernel[N];
byte listener = NOBODY, first = NOBODY;
bit closed;
/* Process 2's turn is not yet due, and whose nap ends no later than that. */
bit early, short_nap[N];
byte holds[N] = { HELD_AT_FIRST, 0, 0 };
bit gate_names_group = HELD_AT_FIRST;
/* The seat that a survey found first, and whether it still has the ticket that was seen. */
byte oldest[N] = NOBODY;
bit outdated[N];
/* For the checks. */
bit idle[N], overtaken;
byte losses, naps;

#ifdef WITH_ONE_AT_A_TIME
#define IS_MEMBER(i) false
#else
#define IS_MEMBER(i) (i < 2)
#endif
#ifdef NO_ABSENCE
#define IS_PRESENT(i) true
#else
#define IS_PRESENT(i) (i == me || present[i])
#endif
#ifdef NO_CALL_EXPIRY
#define IS_EXPECTED(i) (called[i] && gate_names_group && !IS_MEMBER(me))
#else
#define IS_EXPECTED(i) (called[i] && gate_names_group && !IS_MEMBER(me) && IS_PRESENT(i))
#endif
#define BLOCKS(i) (i != me && (holds[i] && !(IS_MEMBER(i) && IS_MEMBER(me)) || IS_EXPECTED(i)))
#define STOPPED_HOLDER(i) (holds[i] && fate[i] == STOPPED)
#define IS_BUSY(i) (!idle[i] && (!in_kernel[i] || short_nap[i]))
#define MAY_HOLD_BACK (me == WATCHED && is_first && early)
#define HAS_TICKET(i) (ticket[i] != 0)
#define MATE (1 - me)
#ifdef NO_LISTEN_FIRST
#define AS_FIRST Try
#define AFTER_LISTEN Patrol
#define AFTER_TRY Listen
#else
#define AS_FIRST Listen
#define AFTER_LISTEN Try
#define AFTER_TRY Patrol
#endif

inline survey(step) { then = step; at = Survey }
inline ring(seat, step) { target = seat; after_ring = step; at = Ring }
inline end_nap(i) { in_kernel[i] = 0; WHEN(fate[i] != RUNNING, present[i] = 0) }
inline reap(i) { WHEN(fate[i] == DEAD, holds[i] = 0; drop_ticket(i)) }
inline find_oldest(i) {
    WHEN(ticket[i] && IS_PRESENT(i) && (oldest[me] == NOBODY || ticket[i] < ticket[oldest[me] % N]), oldest[me] = i)
}

#define MOVE_UP(i, gone) \
    WHEN(ticket[i] > ticket[gone], ticket[i]--); WHEN(oldest[i] == gone, outdated[i] = 1)
inline drop_ticket(seat) {
    if
    :: ticket[seat] ->
        MOVE_UP(0, seat); MOVE_UP(1, seat); MOVE_UP(2, seat);
        WHEN(first == seat, first = NOBODY);
        ticket[seat] = 0; called[seat] = 0; present[seat] = 0; naps = 0
    :: else -> skip
    fi
}

inline attempt(success, failure) {
    if
    :: ANY(BLOCKS) -> at = failure
    :: else ->
        holds[me] = 1; gate_names_group = IS_MEMBER(me); naps = 0;
#ifdef WITH_PATIENCE
        WHEN(LOSS_COUNTS && ticket[WATCHED] && !(ticket[me] && ticket[me] <= ticket[WATCHED]), overtaken = 1);
#endif
        at = success
    fi
}

inline cut_nap() {
#ifdef NO_SHORT_NAP
    skip
#else
    short_nap[me] = 1
#endif
}

inline end_survey() { oldest[me] = NOBODY; outdated[me] = 0; was_closed = 0; closes = 0; at = then; then = 0 }

inline finish() {
#ifdef WITH_FAULTS
    idle[me] = 1; at = Gone
#else
    at = Start
#endif
}

inline fail(how) {
    fate[me] = how; idle[me] = 1; in_kernel[me] = 0; bell[me] = AWAKE; naps = 0;
    is_first = 0; was_called = 0; target = 0; after_ring = 0; then = Gone; end_survey()
}

active [N] proctype process() {
    mtype at = FIRST_STEP, then, after_ring;
    byte target;
    bit was_closed, closes, is_first, was_called;
end:
    do
    /* try_in_turn */
    :: d_step { at == Start ->
#ifdef NO_CLOSING
        at = Arrive
#else
        if
        :: closed -> survey(Arrive)
        :: else -> at = Arrive
        fi
#endif
        }
    :: d_step { at == Arrive -> attempt(Inside, Enqueue) }
    :: d_step { at == Enqueue ->
#ifdef WITH_A_MILLISECOND
        WHEN(me == WATCHED, early = 1);
#endif
        ticket[me] = 1 + HAS_TICKET(0) + HAS_TICKET(1) + HAS_TICKET(2); present[me] = 1; at = Look }

    /* survey */
    :: d_step { at == Survey ->
        was_closed = closed; EACH(find_oldest); closes = oldest[me] != NOBODY && TURN_IS_DUE;
#ifdef NO_OWN_CLOSING
        closes = 0;
#endif
        WHEN(then == Answer, is_first = oldest[me] == me);
        at = (oldest[me] != NOBODY -> Tell : Close) }
    :: d_step { at == Tell ->
        if
        :: outdated[me] || first != oldest[me] ->
            first = (outdated[me] -> NOBODY : oldest[me]);
#ifdef NO_TELLING
            at = Close
#else
            if
            :: oldest[me] != me -> ring(oldest[me], Close)
            :: else -> at = Close
            fi
#endif
        :: else -> at = Close
        fi;
        oldest[me] = NOBODY; outdated[me] = 0 }
    :: d_step { at == Close ->
        WHEN(closed == was_closed, closed = closes);
        WHEN(then == Arrive && closes && closed, then = Enqueue);
        end_survey() }

    /* park_look */
    :: d_step { at == Look ->
        WHEN(me == WATCHED && overtaken, overtaken = 0; losses++; CHECK(turns, losses <= MOST_LOSSES));
        bell[me] = AWAKE; present[me] = 1; is_first = 0; short_nap[me] = 0; survey(Answer) }
    :: d_step { at == Answer ->
#ifdef NO_QUEUEING
        is_first = 1;
#endif
        if
        :: called[me] -> attempt(Leave, Uncall)
        :: else -> at = (is_first -> AS_FIRST : Doze)
        fi }
#ifdef WITH_A_MILLISECOND
    /* attempt_as_first, for one that is overtaken, is patient, or finds the lock busy. */
    :: d_step { at == Answer && MAY_HOLD_BACK -> cut_nap(); at = Try }
    :: d_step { at == Answer && MAY_HOLD_BACK -> cut_nap(); at = Doze }
    :: d_step { at == Answer && MAY_HOLD_BACK -> cut_nap(); listener = me; at = Doze }
    :: d_step { at == Asleep && short_nap[me] -> in_kernel[me] = 0; at = Look }
    :: d_step { me == WATCHED && early && ticket[me] == 1 -> early = 0 }
#endif
    :: d_step { at == Uncall -> called[me] = 0; at = (is_first -> AS_FIRST : Doze) }
    :: d_step { at == Listen -> listener = me; at = AFTER_LISTEN }
    :: d_step { at == Try -> attempt(Leave, AFTER_TRY) }
    :: d_step { at == Patrol ->
        at = Doze;
#if defined(WITH_FAULTS) && !defined(NO_PATROL)
#define DIED_HOLDING(i) (fate[i] == DEAD && holds[i])
        WHEN(ANY(DIED_HOLDING), EACH(reap); at = Look)
#endif
        }
    :: d_step { at == Doze ->
#ifdef NO_BELL_CAS
        bell[me] = AWAKE;
#endif
        WHEN(bell[me] == AWAKE, bell[me] = ASLEEP); is_first = 0; at = Sleep }

    /* park_sleep */
    :: d_step { at == Sleep ->
#ifdef NO_FUTEX_CHECK
        in_kernel[me] = 1;
#else
        in_kernel[me] = bell[me] == ASLEEP;
#endif
        at = Asleep }
    :: d_step { at == Asleep && (!in_kernel[me] || ANY(IS_BUSY)) -> in_kernel[me] = 0; at = Look }
#ifndef WITH_PATIENCE
    :: d_step { at == Asleep && (!in_kernel[me] || ANY(IS_BUSY)) -> in_kernel[me] = 0; at = Leave }
    :: d_step { at == Start -> idle[me] = 1; at = Gone }
#endif
    /* Nobody can move, so time passes: every nap ends, and those who do not come back become absent. */
    :: d_step { at == Asleep && !ANY(IS_BUSY) && !ANY(STOPPED_HOLDER) ->
#if !defined(WITH_FAULTS)
        CHECK(waking, false);
#endif
        naps++;
        CHECK(progress, naps <= MOST_NAPS);
#ifndef NO_NAP_LIMIT
        EACH(end_nap)
#endif
        }

    /* park_leave */
    :: d_step { at == Leave ->
        was_called = called[me]; drop_ticket(me); bell[me] = AWAKE; short_nap[me] = 0;
        WHEN(me == WATCHED, overtaken = 0; losses = 0; early = 0);
        at = (holds[me] && is_first && !was_called && IS_MEMBER(me) -> Call : Unlisten);
        was_called = was_called && !holds[me]; is_first = 0 }
    :: d_step { at == Call ->
        if
        :: ticket[MATE] && !called[MATE] -> called[MATE] = 1; ring(MATE, Unlisten)
        :: else -> at = Unlisten
        fi }
    :: d_step { at == Unlisten -> WHEN(listener == me, listener = NOBODY); survey(Left) }
    :: d_step { at == Left ->
        if
        :: holds[me] -> at = Inside
#ifndef NO_LAST_WAKE
        :: was_called -> at = Wake
#endif
        :: else -> finish()
        fi;
        was_called = 0 }

    /* gate_leave, line_wake and seat_ring. A bell outside the line is cleared before anyone reads it. */
    :: d_step { at == Inside -> holds[me] = 0; at = Wake }
    :: d_step { at == Wake ->
        if
        :: listener != NOBODY -> was_called = 0; ring(listener, Left); listener = NOBODY
        :: else -> finish()
        fi }
    :: d_step { at == Ring ->
        WHEN(bell[target] == ASLEEP, in_kernel[target] = 0);
        WHEN(ticket[target] && !idle[target], bell[target] = RUNG);
        at = after_ring; target = 0; after_ring = 0 }

#ifdef WITH_FAULTS
    :: d_step { at != Gone -> fail(DEAD) }
    :: d_step { at != Gone -> fail(STOPPED) }
    /* Between the store to the bell and the futex call. */
    :: d_step { at == Ring && bell[target] == ASLEEP -> bell[target] = RUNG; fail(DEAD) }
    :: d_step { at == Ring && bell[target] == ASLEEP -> bell[target] = RUNG; fail(STOPPED) }
    :: d_step { present[me] && ANY(IS_BUSY) -> present[me] = 0; naps = 0 }
#endif
    od
}
