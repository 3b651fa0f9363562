"""Scenes for shared data: nothing torn, lost, repeated or made up."""

import asyncio
import pickle
from collections import Counter

from oracle import Event, Room, cut_short, filling, pairs, require, shared_words, values
from stage import PLAIN, TASKS, THREADS, TOKEN_BITS, Scene

import shmlock

# Copied under the guard, packed into a chunk, and in a chunk of its own.
_SIZES = (40, 2000, 60_000, 400_000)
_MOSTLY_SMALL = (970, 27, 2, 1)


def make_item(actor, token, weights=(80, 14, 5, 1)):
    """In each of the encodings: raw bytes, a pickle, and a pickle with buffers beside it."""
    size = actor.random.randrange(actor.random.choices(_SIZES, weights)[0] * 2)
    if actor.chance(0.4):
        return token.to_bytes(8) + size.to_bytes(4) + filling(token, size)
    return token, size, (pickle.PickleBuffer if actor.chance(0.3) else bytes)(filling(token, size))


def token_of(item):
    if isinstance(item, bytes):
        item = int.from_bytes(item[:8]), int.from_bytes(item[8:12]), item[12:]
    token, size, body = item
    require(size < 1 << 20 and bytes(body) == filling(token, size), f"torn item: {token:#x}, of {size} bytes")
    return token


def reconcile(diaries, found, *, maybe_gone=(), excused=0):
    """`found` is every token that came out for good. Up to `excused` others may have died with a getter."""
    repeated = [token for token, count in Counter(found).items() if count > 1]
    require(not repeated, f"repeated items: {len(repeated)}, such as {repeated[:3]}")
    made_up = set(found) - (set(values(diaries, Event.OFFERED)) - set(values(diaries, Event.REFUSED)))
    require(not made_up, f"items that were refused or never put: {len(made_up)}")
    lost = set(values(diaries, Event.ACCEPTED)) - set(found) - set(maybe_gone)
    require(len(lost) <= excused, f"lost items: {len(lost)}, and only {excused} gets were cut short")


class Rejected(Exception):
    pass


class Gets(Scene):
    """Even slots put and odd ones get."""

    styles = (PLAIN, PLAIN, THREADS, TASKS)

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.maxsize = rng.choice((1, 8, 500))

    def open(self):
        return shmlock.Queue(self.name, self.maxsize)

    def step(self, actor, queue):
        return self.consume(actor, queue) if actor.slot % 2 else self._put(actor, queue)

    def _put(self, actor, queue):
        token, timeout = actor.token(), actor.timeout()
        item = make_item(actor, token)
        actor.note(Event.OFFERED, token)
        try:
            actor.exposed = True
            queue.put(item, timeout=timeout)
            actor.exposed = False
        except shmlock.Full:
            actor.exposed = False
            actor.note(Event.REFUSED, token)
            return False
        actor.note(Event.ACCEPTED, token)

    def consume(self, actor, queue):
        timeout = actor.timeout()
        actor.note(Event.BEGUN)
        try:
            actor.exposed = True
            item = queue.get(timeout=timeout)
            actor.exposed = False
        except shmlock.Empty:
            actor.exposed = False
            actor.note(Event.NOTHING)
            return False
        actor.note(Event.CONSUMED, token_of(item))
        queue.task_done()

    async def step_async(self, actor, queue):
        token = actor.token()
        try:
            async with asyncio.timeout(actor.timeout()):
                if actor.slot % 2:
                    actor.note(Event.BEGUN)
                    actor.note(Event.CONSUMED, token_of(await queue.get_async()))
                    queue.task_done()
                else:
                    actor.note(Event.OFFERED, token)
                    await queue.put_async(make_item(actor, token))
                    actor.note(Event.ACCEPTED, token)
        except TimeoutError:
            actor.note(Event.NOTHING if actor.slot % 2 else Event.REFUSED, token)
            return False

    def audit(self, actor, queue):
        left = []
        for _ in range(queue.qsize()):
            left.append(token_of(queue.get_nowait()))
            queue.task_done()
        left += map(token_of, queue.failed())
        queue.clear_failed()
        require(queue.empty() and queue.join(0), "the queue is drained, and join() would still wait")
        diaries = self.stage.diaries.read()
        found = values(diaries, Event.CONSUMED) + left
        reconcile(diaries, found, maybe_gone=values(diaries, Event.HANDLED), excused=self.excused(diaries))

    def excused(self, diaries):
        return cut_short(diaries)


class SafeGets(Gets):
    """The getters live until the round ends, so the count of items is all but exact, and order must hold."""

    def spares(self, slot):
        return slot % 2

    def audit(self, actor, queue):
        super().audit(actor, queue)
        for diary in self.stage.diaries.read():
            latest = {}
            for token in values([diary], Event.CONSUMED):
                require(token > latest.get(token >> TOKEN_BITS, 0), "one producer's items came out of order")
                latest[token >> TOKEN_BITS] = token


class Takes(Gets):
    """No fault excuses a lost item."""

    def style(self, slot, rng):
        return rng.choice((PLAIN, PLAIN, THREADS) if slot % 2 else self.styles)

    def consume(self, actor, queue):
        timeout = actor.timeout()
        try:
            actor.exposed = True
            with queue.take(timeout=timeout) as item:
                actor.exposed = False
                token = token_of(item)
                actor.dawdle()
                if actor.chance(0.1):
                    raise Rejected
                actor.note(Event.HANDLED, token)
                actor.exposed = True
            actor.exposed = False
        except (shmlock.Empty, Rejected):
            return False
        actor.note(Event.CONSUMED, token)


class Records(Scene):
    """Slots 0 and 1 follow. A batch has consecutive tokens, and each record says how many are still to come."""

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.kept = (self.name,)
        self.followers, self.applied = {}, Counter()
        self.length = shared_words(1)  # one that it is known to have reached

    def open(self):
        return shmlock.Journal(self.name)

    def step(self, actor, journal):
        return self._follow(actor, journal) if actor.slot < 2 else self._append(actor, journal)

    def _append(self, actor, journal):
        tokens = [actor.token() for _ in range(actor.random.choice((1, 1, 2, 5)))]
        records = [(tokens[-1] - token, make_item(actor, token, _MOSTLY_SMALL)) for token in tokens]
        for token in tokens:
            actor.note(Event.OFFERED, token)
        index = None
        actor.exposed = True
        if len(records) == 1:
            index = journal.append(records[0])
        else:
            with journal.batch() as batch:
                for record in records:
                    batch.append(record)
        actor.exposed = False
        for token in tokens:
            actor.note(Event.ACCEPTED, token)
        if index is not None:
            actor.note(Event.PLACE, index)
            self.length[0] = index + 1
        actor.dawdle()

    def _tokens(self, records):
        tokens = [token_of(item) for _, item in records]
        for at, (to_come, _) in enumerate(records):
            whole = at + to_come < len(tokens) and tokens[at + to_come] == tokens[at] + to_come
            require(whole, f"torn batch: the records after {tokens[at]:#x} are missing")
        return tokens

    def _follow(self, actor, journal):
        def apply(records):
            actor.note(Event.HANDLED, self._tokens(records)[-1])
            self.applied[actor] += len(records)
            actor.note(Event.PLACE, self.applied[actor] - 1)

        if not (follower := self.followers.get(actor)):
            follower = self.followers[actor] = journal.follow(apply)
        length = self.length[0]
        follower.extend()
        applied = self.applied[actor]
        require(applied == follower.position, f"a follower at {follower.position} was handed {applied} records")
        require(applied >= length, f"a follower stopped at record {applied}, though {length} had been appended")

    def audit(self, actor, journal):
        records = []
        journal.follow(records.extend).extend()
        tokens, diaries = self._tokens(records), self.stage.diaries.read()
        reconcile(diaries, tokens)
        require(len(journal) == len(tokens), f"the journal has {len(tokens)} records, and counts {len(journal)}")
        for token, index in pairs(diaries, Event.ACCEPTED, Event.PLACE) + pairs(diaries, Event.HANDLED, Event.PLACE):
            require(tokens[index : index + 1] == [token], f"record {index} is not the one that was seen there")


_READ, _WRITE, _REPLACE = range(3)
_LATEST, _PUBLISHED = range(2)


class Table(Scene):
    """Each write fills the buffer with the next number. A reader sees one number, and never an old one."""

    def __init__(self, stage, rng):
        super().__init__(stage, rng)
        self.kept = (self.name,)
        self.size = rng.choice((64, 8192, 262144))
        self.room = Room(self.name, [[_WRITE], [_READ, _WRITE, _REPLACE], [_WRITE, _REPLACE]])
        self.numbers = shared_words(2)

    def open(self):
        return shmlock.SharedBuffer(self.name, self.size)

    def step(self, actor, buffer):
        party, timeout = actor.random.choice((_READ, _READ, _WRITE, _REPLACE)), actor.timeout()
        try:
            try:
                self._visit(actor, party, (buffer.read, buffer.write, buffer.replace)[party](timeout=timeout))
            except shmlock.TornDataError:
                self._visit(actor, _WRITE, buffer.write(timeout, repair=True), repairs=True)
        except shmlock.LockTimeout:
            return False

    def _visit(self, actor, party, block, repairs=False):
        published = self.numbers[_PUBLISHED]
        actor.exposed = True
        with block as view:
            actor.exposed = False
            visit = self.room.enter(party, actor.token())
            if party != _REPLACE and not repairs:
                require(bytes(view) == bytes(view[:8]) * (self.size // 8), "torn buffer, and no TornDataError")
                require(int.from_bytes(view[:8]) >= published, "lost write: the buffer has an older one")
            if party != _READ:
                number = self.numbers[_LATEST] = self.numbers[_LATEST] + 1
                half = number.to_bytes(8) * (self.size // 16)
                view[: len(half)] = half
                actor.dawdle()
                view[len(half) :] = half
            self.room.leave(visit)
            actor.exposed = True
        actor.exposed = False
        if party != _READ:
            self.numbers[_PUBLISHED] = number

    def audit(self, actor, buffer):
        try:
            self._visit(actor, _READ, buffer.read())
        except shmlock.TornDataError:
            self._visit(actor, _WRITE, buffer.write(repair=True), repairs=True)
        # Nobody is left to tear it, so a TornDataError is now a false one.
        for party, block in (_WRITE, buffer.write), (_REPLACE, buffer.replace):
            self._visit(actor, party, block())
            self._visit(actor, _READ, buffer.read())


SCENES = {"Queue.get": Gets, "Queue.order": SafeGets, "Queue.take": Takes, "Journal": Records, "SharedBuffer": Table}
