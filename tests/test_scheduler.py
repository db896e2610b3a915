"""The scheduler and its pools, with a model made of lists that checks every token's view of its past."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tidehorn.decoding.pool import Pool
from tidehorn.decoding.scheduler import Scheduler
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.decoding.window import Reach

PAGE, END = 3, 0


def following(tokens):
    return hash(tuple(tokens)) % 7


class Model:
    """A page holds tokens, and a seat both the tokens that steps read and a recurrent state."""

    def __init__(self, recurrent, reach):
        self.reach = reach
        self.recurrent, self.history, self.pools = recurrent, {}, {"pages": {}, "seats": {}}

    def run(self, step):
        self.history |= {target: self.history[source].copy() for target, source in step.copies.get("seats", {}).items()}
        for sequence, start in step.admitted.items():
            self.history[sequence.seat] = self.history.get(sequence.seat, [])[:start] + sequence.tokens[start:]
        for name, pairs in step.copies.items():
            self.pools[name] |= {target: self.pools[name].get(source, {}).copy() for target, source in pairs.items()}
        pages, seats = self.pools["pages"], self.pools["seats"]
        for sequence, position, length in step.singles + step.chunks:
            tokens = self.history[sequence.seat][: position + length]
            for index in range(position, position + length):
                pages.setdefault(sequence.pages[index // PAGE], {})[index % PAGE] = tokens[index]
            window, sinks = self.reach
            for index, token in enumerate(tokens):
                if not window or index < sinks or index > position - window:
                    assert sequence.pages[index // PAGE] and pages[sequence.pages[index // PAGE]][index % PAGE] == token
            assert not (self.recurrent and position) or seats[sequence.seat] == tokens[:position]
            seats[sequence.seat] = tokens
        results = []
        for sequence, position, length in step.choosing:
            tokens = self.history[sequence.seat]
            tokens[position + length :] = [following(tokens[: position + length])]
            results.append([tokens[-1], 0.0, tokens[-1], 0.0])
        return results


PROMPTS = st.lists(st.integers(1, 2), min_size=1, max_size=12)
EVENTS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(1, 7), st.booleans()),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("step")),
)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.lists(EVENTS, min_size=10, max_size=60),
    st.integers(1, 5),
    st.integers(7, 14),
    st.integers(5, 16),
    st.booleans(),
    st.sampled_from([Reach(), Reach(2), Reach(4, 1)]),
)
def test_every_request_is_answered_once_and_rightly_and_nothing_stays_held(
    events, seats, pages, budget, recurrent, reach
):
    scheduler, model = (
        Scheduler(Pool(seats), Pool(pages), PAGE, budget, not recurrent, reach=reach),
        Model(recurrent, reach),
    )
    sequences, answered, flight = [], [], []

    def add(sequence):
        sequences.append(sequence)
        scheduler.add(sequence)

    def advance():
        step = scheduler.schedule()
        assert step.tokens <= budget
        flight.append((step, model.run(step)))
        for sequence in scheduler.finish(*flight.pop(0)) if len(flight) > 1 else []:
            answered.extend([sequence] * bool(sequence.finish_reason))
            if sequence.finish_reason == "branch":
                assert sequence.candidates[0] == following(sequence.tokens)
                for child in [sequence.branch([token]) for token in (1, 2) if len(sequence.output) < 2]:
                    add(child)
                scheduler.release([sequence] * (not sequence.children))

    for kind, *details in events:
        if kind == "add":
            add(Sequence(details[0], Sampling(details[1], end_tokens=(END,), branching=details[2])))
        elif kind == "step":
            advance()
        elif live := [sequence for sequence in sequences if not sequence.finish_reason and not sequence.parent]:
            answered.append(live[details[0] % len(live)])
            scheduler.end(answered[-1], "cancelled")
    for _ in range(5000):
        if all(sequence.finish_reason for sequence in sequences):
            break
        advance()
    assert sorted(map(id, answered)) == sorted(map(id, sequences))
    assert scheduler.pages.available == pages and scheduler.seats.available == seats
    for sequence in sequences:
        if not sequence.sampling.branching:
            tokens = sequence.tokens
            assert sequence.output == [following(tokens[:n]) for n in range(sequence.prompt_length, len(tokens))]
            assert END not in sequence.output[:-1]


def test_a_prefix_is_computed_once():
    scheduler, computed = Scheduler(Pool(1), Pool(9), PAGE, 99, True), []
    for last in 1, 2:
        scheduler.add(Sequence([5] * 10 + [last], Sampling(1)))
        step = scheduler.schedule()
        scheduler.finish(step, [[1, 0.0]])
        computed.append(step.tokens)
    assert computed == [11, 2]
