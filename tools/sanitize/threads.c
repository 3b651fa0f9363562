/* The core under ThreadSanitizer, with threads for processes.
 *
 * The sanitizer knows memory by its address, so all threads share one mapping. Each has its own
 * Segment, life and seat, and dies by dropping its life. What the locks protect is plain memory:
 * an ordering that is too weak shows as a race on it. Usage: threads SECONDS
 */
#include "gate.h"
#include "signals.h"
#include "store.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define THREADS 4
#define PERMITS 2
#define MAPPED_DATA (16 * CHUNK_SIZE)
#define LARGEST_ITEM (2 * LARGEST_INLINE)
#define HANG (30 * SECOND)

#define CHECK(test) ((test) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #test), exit(1)))
#define WHILE_BUSY(call) __extension__({ \
    int result_; \
    while ((result_ = (call)) == -EBUSY) \
        continue; \
    result_; })

typedef struct {
    Segment segment;
    Seat *seat;
    int number;
    unsigned seed;
    uint64_t steps;
} Actor;

typedef struct {
    const char *name;
    uint32_t kind;
    uint64_t size;
    bool (*step)(Actor *); /* false when the scene is over */
} Scene;

static const Scene *scene;
static uint64_t ends_at;
static uint64_t protected[THREADS]; /* plain on purpose */
static uint64_t items_put, items_got;

static bool one_in(Actor *actor, int count) { return rand_r(&actor->seed) % count == 0; }
static bool has_time(void) { return clock_now() < ends_at; }

static void be_born(Actor *actor)
{
    CHECK(!life_take(&actor->segment));
    CHECK(!seat_claim(&actor->segment, &actor->seat));
}

/* The kernel orders a process's last stores before the news of its death. The sanitizer cannot see
 * that, so the life is stored once more: every reaper loads it after its probe. */
static void die(Actor *actor)
{
    STORE(actor->seat->life, actor->segment.life);
    life_end(&actor->segment);
    notices_drop(&actor->segment);
    be_born(actor);
}

static void sleep_in_line(Waiter *waiter)
{
    for (uint64_t hung_at = clock_now() + HANG; !park_sleep(waiter, NEVER);)
        CHECK(clock_now() < hung_at);
}

static void wait_for(Waiter waiter)
{
    if (park_try(&waiter, false) || park_spin(&waiter))
        return;
    park_enqueue(&waiter);
    sleep_in_line(&waiter);
    park_leave(&waiter, true);
}

static uint32_t enter(Actor *actor, Seat *seat, uint32_t group)
{
    uint32_t want = state_of(LINE_GATE, group) | STATE_MARKS;
    wait_for(gate_waiter(&actor->segment, seat, want, 0));
    return want;
}

static bool leave_or_die(Actor *actor, uint32_t want)
{
    if (one_in(actor, 50))
        sched_yield();
    if (one_in(actor, 300))
        die(actor);
    else
        gate_leave(&actor->segment, actor->seat, want);
    return has_time();
}

static void read_all(void)
{
    for (int index = 0; index < THREADS; index++)
        (void)*(volatile uint64_t *)&protected[index];
}

/* Members of group 0 write their own word, those of group 1 read all, and one alone writes all. */
static bool step_gate(Actor *actor)
{
    uint32_t group = one_in(actor, 2) ? GROUP_ALONE : one_in(actor, 2), want = enter(actor, actor->seat, group);
    for (int index = 0; index < THREADS; index++)
        if (group == GROUP_ALONE || (group == 0 && index == actor->number))
            protected[index]++;
    if (group == GROUP_ALONE && one_in(actor, 4))
        gate_downgrade(&actor->segment, actor->seat, want = state_of(LINE_GATE, group = 1));
    if (group == 1)
        read_all();
    return leave_or_die(actor, want);
}

static bool step_permits(Actor *actor)
{
    uint32_t want = enter(actor, actor->seat, GROUP_PERMIT);
    protected[PEEK(actor->seat->permit) & PERMIT_INDEX]++;
    return leave_or_die(actor, want);
}

/* With no lane, a thread stands for a process of another PID namespace. */
static bool step_guard(Actor *actor)
{
    Segment *segment = &actor->segment;
    uint64_t *count = &segment->header->store.count;
    segment->lane = actor->number % 2 ? -1 : segment->lane;
    CHECK(!WHILE_BUSY(guard_enter(segment)));
    CHECK(PEEK(*count) == protected[0]);
    SET(*count, protected[0] + 1);
    bool commits = !one_in(actor, 3);
    protected[0] += commits;
    guard_leave(segment, commits ? 0 : -EAGAIN);
    return has_time();
}

static const Bounds bounds = {8, UNBOUNDED};

static bool may_put(Waiter *waiter)
{
    return LOAD(waiter->segment->header->store.closed) || store_has_room(waiter->segment, bounds, 0);
}

static bool produce(Actor *actor)
{
    Segment *segment = &actor->segment;
    char bytes[LARGEST_ITEM];
    uint64_t index, size = 1 + (uint64_t)rand_r(&actor->seed) % LARGEST_ITEM;
    Payload payload = {.size = size, .bytes = memset(bytes, (char)size, size)};
    wait_for((Waiter){.segment = segment, .seat = actor->seat, .want = state_of(LINE_PUT, 0), .attempt = may_put});
    int result = size <= LARGEST_INLINE ? store_put(segment, &payload, bounds, &index)
                                        : store_stage(segment, actor->seat, &payload, PLACE_FLOWING, bounds, 0);
    if (!result && size > LARGEST_INLINE) {
        CHECK(!payload_write(segment, &payload, 0, bytes, size));
        if (one_in(actor, 100))
            return die(actor), true;
        result = WHILE_BUSY(store_publish(segment, actor->seat, payload.offset, 1, size, &index));
        CHECK(!WHILE_BUSY(store_settle(segment, actor->seat)));
    }
    CHECK(!result || result == -EAGAIN || result == -EBUSY || result == -ESHUTDOWN);
    __atomic_add_fetch(&items_put, !result, __ATOMIC_RELAXED);
    if (has_time())
        return true;
    CHECK(!WHILE_BUSY(store_shut_down(segment, false)));
    return false;
}

static bool consume(Actor *actor)
{
    Segment *segment = &actor->segment;
    char bytes[LARGEST_ITEM];
    Payload payload;
    wait_for((Waiter){.segment = segment, .seat = actor->seat, .want = state_of(LINE_GET, 0), .attempt = store_has_item});
    int in_hand = store_get(segment, actor->seat, &payload, bytes);
    CHECK(in_hand >= 0 || in_hand == -EAGAIN || in_hand == -EBUSY || in_hand == -ESHUTDOWN);
    if (in_hand < 0)
        return in_hand != -ESHUTDOWN;
    if (in_hand) {
        CHECK(!payload_read(segment, &payload, 0, bytes, payload.size));
        if (one_in(actor, 100))
            return die(actor), true;
        errand_begin(actor->seat, ERRAND_GOTTEN);
        CHECK(!WHILE_BUSY(store_settle(segment, actor->seat)));
    }
    CHECK(bytes[0] == (char)payload.size && !memcmp(bytes, bytes + 1, payload.size - 1));
    CHECK(!WHILE_BUSY(store_task_done(segment, actor->seat)));
    __atomic_add_fetch(&items_got, 1, __ATOMIC_RELAXED);
    return true;
}

static bool step_store(Actor *actor) { return actor->number % 2 ? consume(actor) : produce(actor); }

/* The threads take turns; protected[0] says whose it is, and protected[1] that time is up. */
static bool step_condition(Actor *actor)
{
    Segment *segment = &actor->segment;
    uint32_t want = enter(actor, actor->seat, GROUP_ALONE);
    while (protected[0] % THREADS != (uint64_t)actor->number && !protected[1]) {
        Seat *seat;
        CHECK(!seat_claim(segment, &seat));
        Waiter waiter = condition_waiter(segment, seat);
        park_enqueue(&waiter);
        gate_leave(segment, actor->seat, want);
        sleep_in_line(&waiter);
        CHECK(condition_stop_waiting(&waiter));
        enter(actor, actor->seat, GROUP_ALONE);
        park_leave(&waiter, true);
        seat_give_back(segment, seat);
    }
    protected[0]++;
    bool is_over = protected[1] |= !has_time();
    condition_notify(segment, one_in(actor, 2) ? NOTIFY_ALL : THREADS);
    gate_leave(segment, actor->seat, want);
    return !is_over;
}

static void meet(Actor *actor)
{
    uint64_t seen;
    int index = barrier_arrive(&actor->segment, actor->seat, &seen);
    CHECK(index >= 0);
    if (index == THREADS - 1)
        barrier_release(&actor->segment, actor->seat);
    wait_for(barrier_waiter(&actor->segment, actor->seat));
    CHECK(barrier_outcome(&actor->segment, actor->seat) == BARRIER_PASSED);
    barrier_depart(actor->seat);
}

static bool step_barrier(Actor *actor)
{
    protected[actor->number] = has_time();
    meet(actor);
    read_all();
    bool goes_on = protected[0];
    meet(actor);
    return goes_on;
}

/* A watched word passes the turn round. */
static bool step_word(Actor *actor)
{
    uint64_t *word = &actor->segment.header->words[0], seen;
    while ((seen = LOAD(*word)) % THREADS != (uint64_t)actor->number)
        wait_for(word_waiter(&actor->segment, actor->seat, word, seen));
    bool is_over = protected[0] |= actor->number == 0 && !has_time();
    STORE(*word, seen + 1);
    line_wake(&actor->segment, LINE_WATCH);
    return !is_over;
}

static const Scene scenes[] = {
    {"gate", KIND_GROUP_LOCK, 2, step_gate},
    {"permits", KIND_SEMAPHORE, PERMITS, step_permits},
    {"guard", KIND_QUEUE, 0, step_guard},
    {"store", KIND_QUEUE, 0, step_store},
    {"condition", KIND_CONDITION, 0, step_condition},
    {"barrier", KIND_BARRIER, THREADS, step_barrier},
    {"word", KIND_EVENT, 0, step_word},
};

static void *act(void *argument)
{
    Actor *actor = argument;
    be_born(actor);
    do
        actor->steps++;
    while (scene->step(actor));
    life_end(&actor->segment);
    notices_drop(&actor->segment);
    return NULL;
}

static void play(uint64_t span)
{
    Segment segment;
    Actor actors[THREADS];
    pthread_t threads[THREADS];
    char file[MAX_FILE_NAME];
    uint64_t steps = 0;
    snprintf(file, sizeof file, "shmlock.private-%d-%llx", getpid(), (unsigned long long)clock_now());
    Recipe recipe = {{.kind = scene->kind, .is_private = 1, .size = scene->size}, "", "", 0600, (gid_t)-1};
    CHECK(!segment_create(&segment, file, &recipe));
    CHECK(!unlink(strcat(strcpy((char[sizeof SHM_DIRECTORY + MAX_FILE_NAME]){0}, SHM_DIRECTORY "/"), file)));
    CHECK(!ftruncate(segment.fd, DATA_START + MAPPED_DATA) && !segment_map_data(&segment, MAPPED_DATA));
    memset(protected, 0, sizeof protected);
    items_put = items_got = 0;
    ends_at = clock_now() + span;
    for (int number = 0; number < THREADS; number++) {
        actors[number] = (Actor){.segment = segment, .number = number, .seed = (unsigned)number + 1};
        CHECK(!pthread_create(&threads[number], NULL, act, &actors[number]));
    }
    for (int number = 0; number < THREADS; number++) {
        pthread_join(threads[number], NULL);
        steps += actors[number].steps;
    }
    CHECK(items_put == items_got + segment.header->store.failed_count);
    segment_leave(&segment);
    printf("%-10s %9llu steps\n", scene->name, (unsigned long long)steps);
}

int main(int count, char **arguments)
{
    const size_t scene_count = sizeof scenes / sizeof *scenes;
    CHECK(count == 2 && atof(arguments[1]) > 0);
    lifetime_start();
    for (scene = scenes; scene < scenes + scene_count; scene++)
        play((uint64_t)(atof(arguments[1]) * (double)SECOND / (double)scene_count));
    return 0;
}
