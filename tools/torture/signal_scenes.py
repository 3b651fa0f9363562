"""Scenes for the signals: nobody wakes without cause, and nobody sleeps through one."""

import time
from collections import Counter

from oracle import MOST_ACTORS, Event, cut_short, one_at_a_time, require, shared_words, values
from stage import PLAIN, STORM, TASKS, THREADS, Scene
from worker import ACTORS_EACH

import shmlock

_MAY_BE_SET, _SURELY_SET = range(2)


class Flag(Scene):
    """Slot 0 sets and clears. Two counters, odd while it may be set and while it surely is, bracket that."""

    styles = (PLAIN, THREADS, TASKS)

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.spells = shared_words(2)

    def style(self, slot, rng):
        return super().style(slot, rng) if slot else PLAIN

    def open(self):
        return shmlock.Event(self.name)

    def _turn(self, spell, on):
        self.spells[spell] = (self.spells[spell] | 1) + 1 + on

    def _judge(self, before, was_set):
        spell = _MAY_BE_SET if was_set else _SURELY_SET
        contradicts = self.spells[spell] == before[spell] and before[spell] % 2 != was_set
        require(not contradicts, f"a wait returned {was_set}, though the flag was the opposite throughout")
        return was_set

    def step(self, actor, event):
        if not actor.slot:
            return self._flash(actor, event)
        before, timeout = self.spells.tolist(), actor.timeout()
        actor.exposed = True
        was_set = event.wait(timeout)
        actor.exposed = False
        return self._judge(before, was_set)

    async def step_async(self, actor, event):
        return self._judge(self.spells.tolist(), await event.wait_async(actor.timeout()))

    def _flash(self, actor, event):
        self._turn(_MAY_BE_SET, True)
        event.set()
        self._turn(_SURELY_SET, True)
        actor.dawdle()
        self._turn(_SURELY_SET, False)
        event.clear()
        self._turn(_MAY_BE_SET, False)
        actor.dawdle()

    def audit(self, actor, event):
        self._judge(self.spells.tolist(), event.is_set())
        event.clear()


_NOTIFIERS = 2


class Notices(Scene):
    """Slots 0 and 1 notify, and the others wait.

    The next notice would hide a lost one. So once the witness, who is never killed, is due to wake, nobody
    notifies until it has, and a lost notice is a hang.
    """

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.room = one_at_a_time(self.name)
        self.notices, self.arrivals, self.witness_is_due = (shared_words(1) for _ in range(3))
        self.line = shared_words(MOST_ACTORS)  # arrival and slot of each who may still be waiting for a notice
        self.occupants = shared_words(self.slots)  # a slot's earlier processes are dead
        self.witness = rng.choice((None, _NOTIFIERS))  # waiting for it slows a storm, so some have none
        self.lock_kind = rng.choice((None, "Lock", "RLock"))

    def style(self, slot, rng):
        return PLAIN if slot == self.witness else super().style(slot, rng)

    def spares(self, slot):
        return slot == self.witness

    def open(self):
        return shmlock.Condition(self.name, self.lock_kind and getattr(shmlock, self.lock_kind)(f"{self.name}-lock"))

    def step(self, actor, condition):
        self.occupants[actor.slot] = actor.number // ACTORS_EACH
        if actor.slot < _NOTIFIERS and self.witness_is_due[0]:
            time.sleep(0.0001)  # the witness needs the lock, and a CPU
            return False
        actor.exposed = True
        with condition:
            actor.exposed = False
            got_on = (self._notify if actor.slot < _NOTIFIERS else self._wait)(actor, condition)
            visit = self.room.enter(0, actor.token())
            actor.dawdle()
            self.room.leave(visit)
            actor.exposed = True
        return got_on

    def _wait(self, actor, condition):
        before, timeout = self.notices[0], None if actor.slot == self.witness else actor.timeout()
        self.arrivals[0] += 1
        self.line[actor.number] = self.arrivals[0] * self.slots + actor.slot
        actor.exposed = True
        woken = condition.wait(timeout)
        actor.exposed = False
        self.line[actor.number] = 0
        if actor.slot == self.witness:
            self.witness_is_due[0] = False
        require(not woken or self.notices[0] != before, "a wait was woken, and nobody had notified")
        return woken

    def _notify(self, actor, condition):
        if self.witness_is_due[0]:
            return False
        line = sorted((entry, number) for number, entry in enumerate(self.line) if entry)
        self.notices[0] += 1
        if self.stage.phase == STORM and actor.chance(0.2):
            count = len(line)
            condition.notify_all()
        else:
            count = actor.random.choice((1, 1, 1, 2))
            condition.notify(count)
        # The dead may take a notice, but must pass it on.
        living = [entry % self.slots for entry, number in line if self._may_live(entry % self.slots, number)]
        self.witness_is_due[0] = self.witness in living[:count]
        for _, number in line[:count]:
            self.line[number] = 0

    def _may_live(self, slot, number):
        return self.occupants[slot] == number // ACTORS_EACH

    def audit(self, actor, condition):
        with condition:
            if condition.abandoned:
                condition.mark_repaired()


class Meetings(Scene):
    """Each meeting runs the action once and hands out each index once."""

    parties = 3

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.last_action = shared_words(1)
        # Each death excuses a missing party, so some rounds have only stops and timeouts.
        self.is_gentle = rng.random() < 0.3

    def spares(self, slot):
        return self.is_gentle

    def open(self):
        return shmlock.Barrier(self.name, self.parties)

    def step(self, actor, _):
        def action():
            exposed, actor.exposed = actor.exposed, False
            self.last_action[0] = actor.token()
            actor.note(Event.HANDLED)
            actor.note(Event.BEGUN)
            actor.exposed = exposed

        barrier = shmlock.Barrier(self.name, self.parties, action)
        before, timeout = self.last_action[0], actor.timeout() if actor.chance(0.1) else None
        actor.note(Event.BEGUN)
        try:
            actor.exposed = True
            index = barrier.wait(timeout)
            actor.exposed = False
        except shmlock.BrokenBarrierError:
            actor.exposed = False
            actor.note(Event.NOTHING)
            if barrier.broken:
                barrier.reset()
            return False
        actor.note(Event.PLACE, index)
        require(self.last_action[0] != before, "a party passed the barrier, and no action ran while it waited")

    def audit(self, actor, barrier):
        diaries = self.stage.diaries.read()
        passes, meetings = Counter(values(diaries, Event.PLACE)), len(values(diaries, Event.HANDLED))
        unknown = cut_short(diaries)
        # One who is interrupted withdraws, and the next to arrive may then repeat an index.
        repeats = unknown if self.stage.has_interrupts and not self.is_gentle else 0
        passed = max(passes[self.parties - 1], max(passes.values()) - repeats)
        fits = passed <= meetings and passes.total() <= meetings * self.parties
        require(fits, f"{meetings} meetings handed out the indices {passes}")
        require(passed * self.parties - passes.total() <= unknown, f"parties passed without their fellows: {passes}")


SCENES = {"Event": Flag, "Condition": Notices, "Barrier": Meetings}
