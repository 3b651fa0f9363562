#include "park.h"
#include "signals.h"

#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define TURN MILLISECOND                  /* newcomers may overtake for this long; less costs throughput */
#define GRACE (10 * MILLISECOND)          /* a waiter this late is passed over until it looks again */
#define LONGEST_GRACE SECOND              /* for one that has been late before, so that the slow get in */
#define NOTICE_GRACE (500 * MILLISECOND)  /* passing a notice on wakes one waiter too many, so be sure */
#define OVERTAKEN_NAP (250 * MICROSECOND) /* spares a busy user one wake-up call for each release */
#define SHORTEST_NAP (2 * MILLISECOND)    /* the first waiter patrols at a 64th of its wait so far */
#define FRONT_NAP (20 * MILLISECOND)
#define FRONT_RANKS 3                     /* these stand ready to replace a first waiter that dies */
#define BACK_NAP (80 * MILLISECOND)
#define LONGEST_NAP (900 * MILLISECOND)   /* for tasks far back, which have no signals to look for */
#define SLICE (90 * MILLISECOND)          /* Python's signal handlers run at least this often */
#define SPIN_SPAN (20 * MICROSECOND)      /* about what sleeping and being woken costs */
#define YIELD_AFTER (4 * MICROSECOND)
#define QUIET_SPAN 400                    /* nanoseconds without an entry that show a lock is not busy */
#define LONG_QUIET_SPAN (2 * MICROSECOND) /* among tight loops, which a look alone can stall for the shorter one */
#define TIGHT_LOOP 700                    /* nanoseconds for each entry, below which one core is faster than two */
#define BUSY_LOOKS 3

typedef struct {
    Seat *first; /* the oldest waiter that is present */
    uint64_t first_ticket;
    uint32_t rank;
    bool sponsored;
} Survey;

static uint32_t line_of(const Waiter *waiter) { return state_line(waiter->want); }
static Line *shared_line(const Waiter *waiter) { return &waiter->segment->header->lines[line_of(waiter)]; }
static bool takes_turns(uint32_t line) { return line < LINE_WATCH; }

static bool is_shared_group(uint32_t want)
{
    return state_line(want) <= LINE_SIDE_GATE && state_group(want) < GROUP_PERMIT;
}

/* An event loop cannot sleep on a futex, so it listens on a datagram socket. From another network
 * namespace this gets nowhere, and the waiter finds out at the end of its nap. */
static void press_doorbell(uint64_t doorbell)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "shmlock.%llx",
                          (unsigned long long)doorbell);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return;
    sendto(fd, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&address,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length));
    close(fd);
}

void seat_ring(Seat *seat, uint64_t now)
{
    uint64_t absent_at = LOAD(seat->absent_at), sooner = now + PEEK(seat->grace);
    if (sooner < absent_at)
        CAS(seat->absent_at, absent_at, sooner);
    if (SWAP(seat->bell, BELL_RUNG) != BELL_ASLEEP)
        return;
    STEP("ring.rung");
    uint64_t doorbell = PEEK(seat->doorbell);
    if (doorbell)
        press_doorbell(doorbell);
    else
        syscall(SYS_futex, &seat->bell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void line_wake_all(Segment *segment, uint32_t line)
{
    uint64_t now = clock_now();
    FOR_EACH_SEAT(seat, segment)
        if (LOAD(seat->ticket) && state_line(PEEK(seat->want)) == line)
            seat_ring(seat, now);
}

void line_wake_slow(Segment *segment, uint32_t line)
{
    uint32_t listener = SWAP(segment->header->lines[line].listener, 0);
    STEP("ring.taken");
    if (listener && !takes_turns(line))
        line_wake_all(segment, line);
    else if (listener && listener <= seats_used(segment))
        seat_ring(&segment->seats[listener - 1], clock_now());
}

/* A lent seat shows its job, and its life still names the caller. */
static bool is_sponsor(const Waiter *waiter, const Seat *seat)
{
    return LOAD(seat->state) == (waiter->want | PHASE_IN) &&
           (waiter->sponsor == SPONSOR_ANYONE || waiter->sponsor == PEEK(seat->pid) ||
            waiter->sponsor == life_pid(LOAD(seat->life)));
}

/* Reads the line from the seats, and brings its hints up to date. */
static Survey survey(Waiter *waiter, uint64_t now)
{
    Line *line = shared_line(waiter);
    uint64_t was_closing_at = LOAD(line->closes_at), closes_at = 0;
    Survey seen = {.first_ticket = NEVER};
    FOR_EACH_SEAT(seat, waiter->segment) {
        seen.sponsored |= waiter->sponsor && is_sponsor(waiter, seat);
        uint64_t ticket = LOAD(seat->ticket);
        if (!ticket || (ticket & TICKET_STATUS) > TICKET_CALLED || state_line(PEEK(seat->want)) != line_of(waiter) ||
            (seat != waiter->seat && !seat_is_present(seat, now)))
            continue;
        ticket &= ~(uint64_t)TICKET_STATUS;
        seen.rank += ticket < waiter->ticket;
        if (ticket < seen.first_ticket) {
            seen.first = seat;
            seen.first_ticket = ticket;
        }
    }
    if (seen.first && takes_turns(line_of(waiter))) {
        uint64_t arrived = PEEK(seen.first->since), turn_at = PEEK(line->turn_at);
        closes_at = GREATER(arrived, turn_at) + TURN;
        closes_at = now >= closes_at ? 1 : closes_at; /* past on the coarse clock too */
        if (PEEK(line->first) != seen.first_ticket) {
            POKE(line->first, seen.first_ticket);
            if (seen.first != waiter->seat)
                seat_ring(seen.first, now);
        }
    }
    if (closes_at != was_closing_at)
        CAS(line->closes_at, was_closing_at, closes_at);
    return seen;
}

static bool try_in_turn(Waiter *waiter, bool thorough)
{
    uint64_t now = clock_now();
    while (!line_is_open(shared_line(waiter), now)) {
        Survey seen = survey(waiter, now);
        if (seen.sponsored || !seen.first || line_is_open(shared_line(waiter), now))
            break;
        if (!thorough || seat_reap_if_dead(waiter->segment, seen.first) <= 0)
            return false;
    }
    return waiter->attempt(waiter);
}

static Patrol patrol_for(const Waiter *waiter)
{
    return line_of(waiter) == LINE_GATE && !waiter->segment->permit_count ? PATROL_BLOCKERS : PATROL_HOLDERS;
}

bool park_try(Waiter *waiter, bool thorough)
{
    if (try_in_turn(waiter, thorough))
        return true;
    if (!thorough)
        return false;
    /* Somebody else may have done the reaping, so try again whatever this finds. */
    seats_patrol(waiter->segment, PATROL_HOLDERS);
    return try_in_turn(waiter, thorough);
}

/* Taking a lock from a user in a tight loop would move its cache lines at every entry. */
static bool is_quiet(Waiter *waiter, uint64_t *now)
{
    uint64_t before = waiter->pulse(waiter);
    *now = spin_until(*now + (waiter->loops_tightly ? LONG_QUIET_SPAN : QUIET_SPAN));
    return before == waiter->pulse(waiter);
}

static void note_win(Waiter *waiter, uint64_t now)
{
    POKE(waiter->segment->won_at, now);
    POKE(waiter->segment->entries_at_win, PEEK(waiter->seat->entries));
}

bool park_spin(Waiter *waiter)
{
    uint64_t start = clock_now(), now = start;
    uint64_t entries = PEEK(waiter->seat->entries) - PEEK(waiter->segment->entries_at_win) + 1;
    waiter->loops_tightly = (start - PEEK(waiter->segment->won_at)) / TIGHT_LOOP < entries;
    /* One who has just found a lock taken does not snatch it before looking at how busy it is. */
    if (!waiter->pulse && park_try(waiter, false))
        return true;
    for (int busy = 0; now < start + SPIN_SPAN;) {
        if (!process.has_other_cpus || !line_is_open(shared_line(waiter), now))
            return park_try(waiter, false);
        if (waiter->pulse && !is_quiet(waiter, &now)) {
            if ((waiter->overtaken = ++busy == BUSY_LOOKS))
                return false;
            continue;
        }
        busy = 0;
        if (!waiter->pulse) {
            /* Whoever is to bring the news may be waiting for this very CPU. */
            if (now > start + YIELD_AFTER)
                sched_yield();
            now = spin_until(now + QUIET_SPAN);
        }
        if (waiter->attempt(waiter)) {
            note_win(waiter, now);
            return true;
        }
    }
    return false;
}

void park_enqueue(Waiter *waiter)
{
    Seat *seat = waiter->seat;
    waiter->since = waiter->due = waiter->patrol_at = clock_now();
    waiter->grace = line_of(waiter) == LINE_CONDITION ? NOTICE_GRACE : GRACE;
    waiter->listening = false;
    POKE(seat->want, waiter->want);
    POKE(seat->since, waiter->since);
    POKE(seat->doorbell, waiter->doorbell);
    POKE(seat->grace, waiter->grace);
    POKE(seat->absent_at, waiter->since + waiter->grace);
    waiter->ticket = ADD(waiter->segment->header->tickets, 1) << 2;
    STORE(seat->ticket, waiter->ticket);
    STEP("wait.enqueued");
}

static void listen_for_change(Waiter *waiter)
{
    STORE(shared_line(waiter)->listener, seat_index(waiter->segment, waiter->seat) + 1);
    waiter->listening = true;
}

/* The first waiter's attempt. If it fails, `nap` is cut to when the next one is due. */
static bool attempt_as_first(Waiter *waiter, uint64_t now, uint64_t *nap)
{
    Line *line = shared_line(waiter);
    uint64_t turn_at = PEEK(line->turn_at), due = GREATER(waiter->since, turn_at) + TURN;
    bool its_turn = now >= due || due > now + 2 * TURN;
    bool overtaken = !its_turn && (waiter->overtaken || (waiter->listening && !PEEK(line->listener)));
    /* Waking up may have taken the CPU from a busy user, who then looks quiet. So among tight loops
     * only a whole nap without an entry counts. */
    bool is_patient = !its_turn && waiter->pulse && waiter->loops_tightly;
    if (is_patient) {
        uint64_t before = waiter->last_pulse;
        overtaken = before != (waiter->last_pulse = waiter->pulse(waiter));
    }
    waiter->overtaken = waiter->listening = false;
    if (!overtaken)
        listen_for_change(waiter);
    if (!its_turn)
        *nap = LESSER(*nap, overtaken ? LESSER(due - now, OVERTAKEN_NAP) : due - now);
    bool may_try = its_turn || !waiter->pulse || (is_patient ? !overtaken : is_quiet(waiter, &now));
    return may_try && waiter->attempt(waiter);
}

static uint64_t usual_nap(const Waiter *waiter, uint32_t rank, uint64_t now)
{
    if (rank == 0)
        return LESSER(GREATER((now - waiter->since) / 64, SHORTEST_NAP), FRONT_NAP);
    if (rank < FRONT_RANKS)
        return FRONT_NAP;
    return waiter->doorbell ? LESSER(BACK_NAP + rank * MILLISECOND, LONGEST_NAP) : BACK_NAP;
}

/* Says "I am here". One that was passed over for being late asks for more time from now on. */
static void show_presence(Waiter *waiter, uint64_t now)
{
    Seat *seat = waiter->seat;
    uint64_t absent_at = LOAD(seat->absent_at);
    if (now > absent_at) {
        waiter->grace = LESSER(2 * (waiter->grace + now - absent_at), LONGEST_GRACE);
        POKE(seat->grace, waiter->grace);
    }
    STORE(seat->bell, BELL_AWAKE);
    STORE(seat->absent_at, now + waiter->grace);
}

static uint64_t look_once(Waiter *waiter, uint64_t now)
{
    Survey seen = survey(waiter, now);
    uint64_t nap = usual_nap(waiter, seen.rank, now);
    waiter->is_first = seen.first == waiter->seat;
    if (!takes_turns(line_of(waiter))) {
        if (line_of(waiter) == LINE_WATCH)
            listen_for_change(waiter);
        else if (!waiter->is_first && seen.first && LOAD(seen.first->ticket) & TICKET_CALLED)
            seats_patrol(waiter->segment, PATROL_HOLDERS); /* a dead one would keep the notice for its long grace */
        return waiter->attempt(waiter) ? 0 : nap;
    }
    bool called = LOAD(waiter->seat->ticket) & TICKET_CALLED;
    if ((called || seen.sponsored) && waiter->attempt(waiter))
        return 0;
    if (called)
        STORE(waiter->seat->ticket, waiter->ticket);
    return waiter->is_first && attempt_as_first(waiter, now, &nap) ? 0 : nap;
}

uint64_t park_look(Waiter *waiter)
{
    for (;;) {
        uint64_t now = clock_now();
        show_presence(waiter, now);
        uint64_t nap = look_once(waiter, now);
        if (!nap)
            return 0;
        if (waiter->is_first && now >= waiter->patrol_at) {
            waiter->patrol_at = now + SHORTEST_NAP / 2;
            if (line_of(waiter) == LINE_CONDITION)
                condition_pass_over_absent(waiter->segment, now);
            int reaped = seats_patrol(waiter->segment, patrol_for(waiter));
            if (reaped > 0)
                continue;
            waiter->met_damage = reaped == -EUCLEAN;
        }
        STORE(waiter->seat->absent_at, now + nap + waiter->grace);
        STEP("wait.sleeping");
        /* If the bell rang meanwhile, the caller's sleep ends at once. */
        CAS(waiter->seat->bell, BELL_AWAKE, BELL_ASLEEP);
        return nap;
    }
}

bool park_sleep(Waiter *waiter, uint64_t deadline)
{
    uint32_t *bell = &waiter->seat->bell;
    for (uint64_t slice_end = clock_now() + SLICE;;) {
        if (!activity_begin())
            return false;
        uint64_t now = clock_now();
        bool resumes_nap = now < waiter->due && LOAD(*bell) == BELL_ASLEEP;
        uint64_t nap = resumes_nap ? waiter->due - now : park_look(waiter);
        activity_end();
        if (!nap)
            return true;
        now = clock_now();
        waiter->due = now + nap;
        if (now >= deadline || waiter->due > slice_end)
            return false;
        struct timespec span = as_timespec(LESSER(nap, deadline - now));
        if (syscall(SYS_futex, bell, FUTEX_WAIT, BELL_ASLEEP, &span, NULL, 0) && errno == EINTR)
            return false;
        STEP("wait.woken");
        waiter->due = 0;
    }
}

static void call_own_group(Waiter *waiter, uint64_t now)
{
    FOR_EACH_SEAT(seat, waiter->segment) {
        uint64_t ticket = LOAD(seat->ticket);
        if (ticket && !(ticket & TICKET_STATUS) && PEEK(seat->want) == waiter->want &&
            CAS(seat->ticket, ticket, ticket | TICKET_CALLED))
            seat_ring(seat, now);
    }
}

void park_leave(Waiter *waiter, bool served)
{
    if (!waiter->ticket)
        return;
    Header *header = waiter->segment->header;
    uint64_t now = clock_now();
    STEP("wait.leaving");
    bool called = SWAP(waiter->seat->ticket, 0) & TICKET_CALLED;
    waiter->ticket = 0;
    if (served) {
        note_win(waiter, now);
        ADD(header->contended, 1);
        ADD(header->waited, now - waiter->since);
    }
    if (!takes_turns(line_of(waiter)))
        return;
    if (served && waiter->is_first && !called) {
        POKE(shared_line(waiter)->turn_at, now);
        if (is_shared_group(waiter->want))
            call_own_group(waiter, now);
    }
    CAS(shared_line(waiter)->listener, seat_index(waiter->segment, waiter->seat) + 1, 0);
    STEP("wait.left");
    survey(waiter, now);
    if (called && !served) /* the first waiter may have been holding back for this one */
        line_wake(waiter->segment, line_of(waiter));
}
