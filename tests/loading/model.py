"""The order of a global stream, slowly, with lists. It shares only the random numbers."""

import itertools
import math

from tasks.core import randomness

EOS = 1


def shuffled(items, *labels):
    return [items[index] for index in randomness.permutation(len(items), *labels)]


def interleaved(segments):
    """Blocks by how far through their own segment their middles are."""
    placed = []
    for blocks in segments:
        total, before = sum(map(len, blocks)), 0
        for block in blocks:
            placed.append(((before + len(block) / 2) / total, block))
            before += len(block)
    return [block for _, block in sorted(placed, key=lambda pair: pair[0])]


def dealt(blocks, window, *labels):
    hands = min(math.ceil(sum(map(len, blocks)) / window), len(blocks))
    keys = randomness.keys(math.ceil(len(blocks) / hands) * hands, *labels).tolist()
    deals = [
        sorted(range(first, first + hands), key=keys.__getitem__)
        for first in range(0, len(blocks), hands)
    ]
    order = [deal[hand] for hand in range(hands) for deal in deals]
    return [blocks[index] for index in order if index < len(blocks)]


class Task:
    """`segments` are lists of blocks, which are lists of documents."""

    def __init__(self, name, segments, step, length, sizes, seed, epochs):
        self.name, self.step, self.length, self.sizes, self.epochs = (
            name,
            step,
            length,
            sizes,
            epochs,
        )
        self.segments = self.known = segments
        self.seed = randomness.seed_of(seed, name, 0)
        self.epoch, self.start, self.queue = -1, 0, []
        self.ready, self.carried, self.window = [], [], None

    def begin_round(self):
        if self.window is None:
            self.known = self.segments
            documents = [each for blocks in self.known for block in blocks for each in block]
            mean = sum(map(len, documents)) / len(documents)
            self.window = round(self.sizes.least_window_tokens / mean)
        elif len(self.segments) > len(self.known):
            labels = self.seed, self.epoch, len(self.segments), "runs"
            new = dealt(interleaved(self.segments[len(self.known) :]), self.window, *labels)
            self.known, self.queue = self.segments, interleaved([self.queue, new])
            self.read_window()

    def take(self, count):
        while len(self.ready) < count:
            held, self.ready = self.ready, []
            has_more = self.read_window()
            self.ready = held + self.ready
            if not has_more:
                break
        taken, self.ready = self.ready[:count], self.ready[count:]
        return taken

    def read_window(self):
        """Shuffles the next window with what is ready."""
        if not self.queue:
            if self.epoch + 1 == self.epochs:
                self.ready, self.carried = self.ready + [self.carried] * bool(self.carried), []
                return False
            self.epoch, self.start = self.epoch + 1, 0
            labels = self.seed, self.epoch, len(self.known), "runs"
            self.queue = dealt(interleaved(self.known), self.window, *labels)
        left, documents = sum(map(len, self.queue)), []
        while len(documents) < left / math.ceil(left / self.window):
            documents += self.queue.pop(0)
        seed = randomness.seed_of(self.seed, self.epoch, self.start)
        self.start += len(documents)
        examples = self.finished(shuffled(documents, seed, "examples"))
        is_mixed = self.ready or len(examples) != len(documents)
        self.ready = shuffled(self.ready + examples, seed, "all") if is_mixed else examples
        return True

    def finished(self, documents):
        if self.step == "trim":
            return [[*each[: self.length - 1], EOS] for each in documents]
        documents = [[*each[:: -1 if self.step == "reverse" else 1], EOS] for each in documents]
        if self.step == "join":
            tokens = [*self.carried, *itertools.chain(*documents)]
            whole = len(tokens) // self.length * self.length
            documents, self.carried = [tokens[:whole]], tokens[whole:]
        return [
            each[start : start + self.length]
            for each in documents
            for start in range(0, len(each), self.length)
        ]


class Stream:
    """`phases` are pairs of a start in examples, and the tasks' rates."""

    def __init__(self, tasks, phases, length, pack, sizes, seed):
        self.tasks, self.length, self.pack, self.sizes = tasks, length, pack, sizes
        self.seed = randomness.seed_of(seed, 0)
        self.credits = {name: randomness.uniform(1, self.seed, name)[0] for name in tasks}
        self.rows, self.rounds, self.drawn = [], 0, 0
        self.change(phases)

    def change(self, phases):
        self.phases = [(max(0, start - self.drawn), rates) for start, rates in phases]
        self.clock, self.ended = 0, set()

    def take(self, count):
        """Rows, each a list of pairs of a task and an example."""
        while len(self.rows) < count and self.add_group():
            pass
        taken, self.rows = self.rows[:count], self.rows[count:]
        return taken

    def add_group(self):
        ends = [start for start, _ in self.phases[1:]] + [math.inf]
        for (_, rates), end in zip(self.phases, ends, strict=True):
            live = {name: rate for name, rate in rates.items() if name not in self.ended}
            if live and self.clock < end:
                total = sum(rates.values())
                examples = self.round({k: float(f"{v / total:.9g}") for k, v in live.items()}, end)
                self.rows += self.packed(examples) if self.pack else [[each] for each in examples]
                return True
            self.clock = max(self.clock, end) if end < math.inf else self.clock
        return False

    def round(self, rates, end):
        target = min(self.sizes.first_group_tokens << self.rounds, self.sizes.group_tokens)
        taken, drawn, wanted = {}, {}, 16
        while live := sum(rate for name, rate in rates.items() if name not in self.ended):
            wanted = min(wanted, end - self.clock)
            self.clock += wanted
            for name, rate in rates.items():
                count, self.credits[name] = divmod(self.credits[name] + rate * (wanted / live), 1)
                if count and name not in taken:
                    self.tasks[name].begin_round()
                    taken[name], drawn[name] = [], 0
                if count and name not in self.ended:
                    examples = self.tasks[name].take(int(count))
                    taken[name] += examples
                    self.clock -= int(count) - len(examples)
                    self.ended |= {name} if len(examples) < count else set()
                if count:
                    drawn[name] += count
            examples = [each for name in taken for each in taken[name]]
            tokens = sum(map(len, examples))
            if tokens >= 0.9 * target or self.clock >= end:
                break
            lacking = len(examples) * (target - tokens) // tokens + 1 if tokens else 16
            wanted = min(lacking, 31 * max(1, len(examples)))
        listed = [(name, *pair) for name in sorted(taken) for pair in enumerate(taken[name])]
        chances = randomness.uniform(len(listed), self.seed, self.rounds)
        timed = [
            ((turn + chance) / drawn[name], name, example)
            for (name, turn, example), chance in zip(listed, chances, strict=True)
        ]
        self.rounds, self.drawn = self.rounds + 1, self.drawn + len(listed)
        return [(name, example) for _, name, example in sorted(timed)]

    def packed(self, examples):
        rows = []
        for index in sorted(range(len(examples)), key=lambda index: -len(examples[index][1])):
            for row in [*rows, []]:
                if sum(len(examples[each][1]) for each in [*row, index]) <= self.length:
                    rows += [row] * (not row)
                    row.append(index)
                    break
        return [[examples[index] for index in sorted(row)] for row in sorted(rows)]
