"""Scenes for the workers: a death costs at most its own task, order holds, and no failure looks like the end."""

import functools
import itertools
import time

from data_scenes import Rejected, make_item, token_of
from mishaps import kill_self_after
from oracle import Event, one_at_a_time, pairs, require, shared_words, values
from stage import PLAIN, STORM, Scene

import shmlock

# Tasks are pickled, so they find the shared words that their process inherited here.
_inherited = {}


def light_fuse(seconds):
    if seconds:
        kill_self_after(seconds, time.CLOCK_MONOTONIC)


def _fuse(actor, share):
    return actor.random.uniform(0.00001, 0.001) if actor.stage.phase == STORM and actor.chance(share) else 0


class Parents(Scene):
    """Each actor has processes of its own, which must end when it is killed."""

    slots = 2
    has_children = True
    styles = (PLAIN,)
    pause = 0.015

    def open(self):
        return ()


_BATCH = 20
_POOL_WORKERS = 2


def _pool_task(place, fuse, nap, item):
    _inherited["runs"][place] += 1
    if fuse and not _inherited.get("is doomed"):
        _inherited["is doomed"] = True
        _inherited["deaths"][place] += 1
        light_fuse(fuse)
    if nap:  # or a death would seldom find either worker in a task
        time.sleep(nap)
    if item is None:
        raise Rejected
    return item


class Pools(Parents):
    """Each attempt that is lost must be paid for with a death of its own."""

    def step(self, actor, _):
        if "pool" not in _inherited:
            _inherited.update(runs=shared_words(_BATCH), deaths=shared_words(_BATCH), unspent=0)
            _inherited["pool"] = shmlock.WorkerPool(_POOL_WORKERS, max_tasks_per_child=actor.random.choice((None, 50)))
        runs, deaths, tasks = _inherited["runs"], _inherited["deaths"], []
        for place in range(_BATCH):
            token, fuse, retries = actor.token(), _fuse(actor, 0.03), actor.random.choice((0, 0, 2))
            item = None if actor.chance(0.05) else make_item(actor, token)
            if isinstance(item, tuple):
                item = (*item[:2], bytes(item[2]))
            nap = 0.002 * actor.chance(0.5 if fuse else 0.1)
            runs[place] = deaths[place] = 0
            future = _inherited["pool"].schedule(_pool_task, (place, fuse, nap, item), retries=retries)
            tasks.append((future, item and token, retries + 1))
        lost = sum(self._attempts_lost(place, *task) for place, task in enumerate(tasks))
        died = _inherited["unspent"] + sum(deaths)
        require(lost <= died, f"tasks lost {lost} attempts, and at most {died} workers died")
        _inherited["unspent"] = min(died - lost, _POOL_WORKERS)  # their fuses may still be burning

    def _attempts_lost(self, place, future, token, attempts):
        """The fewest that explain its outcome."""
        error, runs = future.exception(), _inherited["runs"][place]
        require(runs <= attempts, f"a task with {attempts - 1} retries ran {runs} times")
        if isinstance(error, shmlock.WorkerDied):
            return attempts if token else 1
        if isinstance(error, Rejected):
            require(token is None, "a future got another task's error")
            return attempts - runs
        require(token_of(future.result()) == token and runs, "a future got another task's result")
        return runs - 1


_ITEMS_EACH = 30


class Runners(Parents):
    def step(self, actor, _):
        fuse, fails_at = _fuse(actor, 0.3), actor.random.randrange(4 * _ITEMS_EACH)
        counter = itertools.count()

        def produce(index):
            if (number := next(counter)) == _ITEMS_EACH:
                raise StopIteration
            if index == 0 and number == fails_at:
                raise Rejected
            if index == 1 and number == 0:
                light_fuse(fuse)
            return index, make_item(actor, number)

        queue, counts = shmlock.Queue(actor.random.choice((0, 1, 8))), [0, 0]
        try:
            with shmlock.QueueRunner(queue, [functools.partial(produce, index) for index in range(2)]):
                for index, item in queue:
                    require(token_of(item) == counts[index], "lost item: a producer's numbers have a gap")
                    counts[index] += 1
                require(counts == [_ITEMS_EACH] * 2, f"a failure looked like the end, after {counts} items")
        except Rejected:
            require(fails_at < _ITEMS_EACH, "an error came from nowhere")
        except shmlock.WorkerDied:
            require(fuse, "a live producer was reported dead")


class Stops(Scene):
    """Slot 0 alone clears the stop. Between two clearings, everyone must see the same first error."""

    stays_open = True

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.clearing = shared_words(1)  # odd from before a clearing until after it

    def style(self, slot, rng):
        return super().style(slot, rng) if slot else PLAIN

    def open(self):
        return shmlock.Coordinator(self.name)

    def step(self, actor, coordinator):
        if actor.slot:
            return self._stop(actor, coordinator)
        coordinator.wait_for_stop(actor.timeout())
        actor.dawdle()
        self.clearing[0] |= 1
        coordinator.clear_stop()
        self.clearing[0] += 1
        coordinator.wait_for_stop()

    def _stop(self, actor, coordinator):
        epoch, token = self.clearing[0], actor.token()
        actor.exposed = True
        coordinator.request_stop(Rejected(token))
        stopped, error = coordinator.should_stop(), coordinator.error
        actor.exposed = False
        if epoch % 2 == 0 and self.clearing[0] == epoch:
            require(stopped and isinstance(error, Rejected), f"a requested stop shows as {stopped} and {error!r}")
            actor.note(Event.HANDLED, error.args[0])
            actor.note(Event.PLACE, epoch)

    def audit(self, actor, coordinator):
        first = {}
        for token, epoch in pairs(self.stage.diaries.read(), Event.HANDLED, Event.PLACE):
            require(first.setdefault(epoch, token) == token, "a later error replaced the first")
        require(len(set(first.values())) == len(first), "an error outlasted clear_stop()")


def _ordered_task(token, fails):
    scene, actor = _inherited["runner"]
    exposed, actor.exposed = actor.exposed, False
    visit = scene.room.enter(0, token)
    turn = scene.turns[0] = scene.turns[0] + 1
    actor.note(Event.REFUSED, scene.dropped_up_to[0])
    actor.note(Event.HANDLED, token)
    actor.note(Event.PLACE, turn)
    actor.dawdle()
    scene.room.leave(visit)
    if fails:
        scene.dropped_up_to[0] = scene.recent_id[0]
        raise Rejected
    actor.note(Event.CONSUMED, token)
    actor.exposed = exposed


def _has_cause(error):
    """A task that was submitted whole is dropped only for a failure, though a slow waiter may not learn which."""
    return not isinstance(error, shmlock.TaskDropped) or "long ago" in str(error) or "Three runners" in str(error)


class Orders(Scene):
    """Slots 0 and 1 serve, and the others submit."""

    stays_open = True

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.kept = (self.name,)
        self.room = one_at_a_time(self.name)
        self.turns, self.recent_id, self.dropped_up_to = (shared_words(1) for _ in range(3))

    def style(self, slot, rng):
        return PLAIN if self.serves(slot) else super().style(slot, rng)

    def serves(self, slot):
        return slot < 2

    def open(self):
        return shmlock.OrderedExecutor(self.name)

    def step(self, actor, executor):
        if self.serves(actor.slot):
            _inherited["runner"] = self, actor
            executor.serve()
            require(False, "serve() returned, and nobody had shut the executor down")
        token, timeout = actor.token(), actor.timeout()
        try:
            actor.exposed = True
            task = executor.submit(_ordered_task, token, actor.chance(0.02))
            actor.exposed = False
            actor.note(Event.OFFERED, token)
            actor.note(Event.PLACE, task)
            self.recent_id[0] = task
            actor.exposed = True
            done = executor.wait_for(task, timeout)
            actor.exposed = False
        except (Rejected, shmlock.WorkerDied, shmlock.TaskDropped) as error:
            require(_has_cause(error), "lost task: it was dropped for no failure, and its submit() had returned")
            executor.clear_error()
            return False
        if done:
            actor.note(Event.ACCEPTED, token)
        return done

    def audit(self, actor, executor):
        diaries = self.stage.diaries.read()
        ids = dict(pairs(diaries, Event.OFFERED, Event.PLACE))
        ran = [token for token, _ in sorted(pairs(diaries, Event.HANDLED, Event.PLACE), key=lambda pair: pair[1])]
        require(len(set(ids.values())) == len(ids), "two tasks had one id")
        require(len(set(ran)) == len(ran), "a task ran twice")
        order = [ids[token] for token in ran if token in ids]
        require(order == sorted(order), "tasks ran out of order")
        for dropped, token in pairs(diaries, Event.REFUSED, Event.HANDLED):
            require(token not in ids or ids[token] > dropped, "a task ran, though it was pending when another failed")
        unfinished = set(values(diaries, Event.ACCEPTED)) - set(values(diaries, Event.CONSUMED))
        require(not unfinished, f"{len(unfinished)} tasks read as done, and had not returned")


SCENES = {"WorkerPool": Pools, "QueueRunner": Runners, "Coordinator": Stops, "OrderedExecutor": Orders}
