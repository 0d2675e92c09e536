"""The store's and the presets' rules, with the default embedder, against values worked out apart."""

import asyncio
import functools
import math

import numpy as np
import pytest
import torch
from pytest import approx

from rlhf.episode import TURNS
from rlhf.errors import InputError
from rlhf.experience import base
from rlhf.experience.embedder import Embedder
from rlhf.experience.method import PRESETS
from rlhf.experience.retriever import retriever_loss
from rlhf.experience.store import ExperienceStore, Record
from rlhf.recipe.experience import ExperienceSettings
from tests.helpers import episode_of, need, reply_of

CAT, KITTEN, TAX, RAIN = (
    "Feed the cat",
    "Give the kitten its food",
    "File a tax return",
    "Will it rain today?",
)


@pytest.fixture(scope="module")
def embedder():
    try:
        return Embedder(ExperienceSettings(name="reme").embedder)
    except InputError as error:
        need(False, f"The embedder cannot be downloaded: {error}")


@pytest.fixture
def make(embedder, monkeypatch):
    monkeypatch.setattr(base, "Embedder", lambda _: embedder)  # spares loading it again
    return lambda name, **settings: PRESETS[name](ExperienceSettings(name=name, **settings), len)


def played(reward, *turns, group=0):
    """`turns` are observations and actions in turn."""
    episode = episode_of([2], reply_of([3]), group, reward=reward)
    for _ in turns[2::2]:
        episode.add_turn(np.array([2], np.int32), reply_of([3]))
    episode.notes[TURNS] = [
        {"observation": o, "action": a} for o, a in zip(turns[::2], turns[1::2], strict=True)
    ]
    return episode


def learn(experience, *episodes, step=1, writer=None):
    """Each episode has been shown what the store had for it."""

    async def write(requests):
        return list(map(writer, requests))

    shown = {e: experience.look_up(*[base.task_of(e)] * 2, True)[1] for e in episodes}
    asyncio.run(experience.learn(shown, step, write))


def values(experience):
    return {(each.key[-1], each.text): each.value for each in experience.store.records}


def test_a_value_is_the_mean_of_its_targets():
    (record := Record(1, (CAT,), "", value=0.5, count=2)).update(1)
    assert (record.value, record.count) == (approx(2 / 3), 3)


def test_the_embedder_gives_the_cosines_of_sentence_transformers(embedder):
    """The figures are from that library's own `encode`."""
    assert [embedder.embed(CAT) @ embedder.embed(e) for e in (CAT, KITTEN, TAX)] == approx(
        [1, 0.686, 0.068], abs=1e-3
    )
    assert all(np.isfinite(embedder.embed(each)).all() for each in ("", "\ud800", "word " * 5000))


def test_the_nearest_come_first_and_of_equals_the_older(embedder):
    store = ExperienceStore(embedder)
    assert store.retrieve((CAT,), 2) == []
    for number, key in enumerate([TAX, KITTEN, RAIN] * 30):
        store.write((key,), str(number))
    assert [each.text for each in store.retrieve((CAT,), 3)] == ["1", "4", "7"]
    store.prune(lambda each: each.text in ("0", "4"))
    store.write((CAT,), "new")
    assert [each.text for each in store.retrieve((CAT,), 3)] == ["new", "1", "7"]
    assert {number: each.text for number, each in store.with_ids({2, 5, 91, 92}).items()} == {
        2: "1",
        91: "new",
    }

    (again := ExperienceStore(embedder, is_random=True)).restore(store.files())
    assert again.files() == store.files()
    assert {each.key for each in again.retrieve((CAT,), 20)} >= {(TAX,), (KITTEN,), (RAIN,)}


@pytest.mark.parametrize("name", PRESETS)
def test_an_empty_store_adds_nothing(make, name):
    assert make(name).advised(messages := [{"role": "user", "content": CAT}]) == messages


def test_memento_shows_failures_apart_and_fits_its_room(make):
    episodes = played(1, KITTEN, "Fish"), played(0, CAT, "Stones"), played(1, TAX, "Form 7")
    learn(memento := make("memento", retrieve=2), *episodes)
    assert (
        memento.advice(CAT) == f'Failed replies: "Stones" to "{CAT}"\n\n{KITTEN}\nThe correct reply was: Fish'
    )
    assert memento.advice(CAT, "It purrs.") == ""
    learn(narrow := make("memento", max_tokens=50), *episodes)
    assert narrow.advice(CAT) == f'Failed replies: "Stones" to "{CAT}"'


def test_a_tasks_early_failures_do_not_hide_its_success(make):
    learn(memento := make("memento"), *(played(0, CAT, str(n)) for n in range(9)), played(1, CAT, "Fish"))
    assert "Fish" in memento.advice(CAT)


def test_the_last_question_of_a_conversation_is_the_task(make):
    learn(memento := make("memento", retrieve=1), played(1, CAT, "Fish"), played(1, TAX, "Form 7"))
    asked = {"role": "user", "content": [{"type": "text", "text": KITTEN}]}
    shots = [{"role": "user", "content": TAX}, {"role": "assistant", "content": "Form 7"}]
    *earlier, last = memento.advised([*shots, asked])
    assert (
        earlier == shots and "Fish" in last["content"][0]["text"] and last["content"][1:] == asked["content"]
    )


def test_the_retrievers_loss():
    logits = torch.tensor([[0.0, math.log(4)]])  # a chance of 0.8
    assert retriever_loss(logits, torch.tensor([1]), 1.0) == approx(0.223, abs=1e-3)
    assert retriever_loss(logits, torch.tensor([1]), 3.0) == approx(0.669, abs=1e-3)
    assert retriever_loss(logits, torch.tensor([0]), 3.0) == approx(-math.log(0.2))


def test_a_learned_retriever_prefers_the_cases_that_led_to_success(make):
    memento = make("memento", retriever="learned", retrieve=1, retrain_every=1)
    learn(memento, played(1, KITTEN, "Fish"), played(1, CAT, "Milk"))
    (helps, misleads), train = memento.store.records, functools.partial(memento.learn, write=None)
    asyncio.run(train({played(1, TAX, "a"): [helps]}, 2))
    assert "Milk" in memento.advice(CAT)  # by similarity, until there are both labels
    shown = {played(n % 2, TAX if n else RAIN, "a"): [helps if n % 2 else misleads] for n in range(64)}
    asyncio.run(train(shown, 3))
    assert "Fish" in memento.advice(CAT)
    (again := make("memento", retriever="learned", retrieve=1)).restore(memento.files())
    assert again.advice(CAT) == memento.advice(CAT)


def test_rememberers_targets(make):
    learn(whole := make("rememberer", gamma=0.9), played(1, CAT, "open", "A bowl", "fill"))
    assert values(whole) == {(CAT, "open"): approx(0.9), ("A bowl", "fill"): 1}

    one = make("rememberer", gamma=0.9, lookahead=1)
    learn(one, played(0.5, CAT, "open", "A bowl", "fill"), played(0, CAT, "call", "A bowl", "drop"))
    assert values(one)[CAT, "call"] == approx(0.45)  # by the best action that follows, not the one taken
    advice = one.advice(CAT, "A bowl")
    assert advice.endswith('A bowl\nThe best reply was: fill\nIts value: 0.5\nDo not reply: "drop" (value 0)')


def test_rememberer_drops_the_worst_action_and_the_most_redundant_state(make):
    full = make("rememberer", max_actions=2, max_states=3)
    learn(full, *(played(reward, CAT, action) for reward, action in ((0.2, "a"), (0.1, "b"), (0.3, "c"))))
    learn(full, played(1, KITTEN, "a"), played(1, TAX, "a"), played(1, "Feed the cat!", "a"))
    assert [*values(full)] == [(CAT, "a"), (CAT, "c"), (KITTEN, "a"), (TAX, "a")]
    learn(full, played(1, RAIN, "a"))
    assert [*values(full)] == [(CAT, "a"), (CAT, "c"), (TAX, "a"), (RAIN, "a")]


def scripted(request):
    """Its lesson is the attempt's own action, and it grades "vague" poorly."""
    if "How useful" in request:
        return "4" if "vague" in request else "I would say 5."
    _, task, action, *_ = (line.partition(": ")[2] for line in request.splitlines())
    return None if action == "lost" else f"**When:** {task}\n**Lesson:** {action}"


def test_reme_keeps_graded_distinct_lessons_of_successes(make):
    attempts = (CAT, "Fish"), (KITTEN, "Milk"), (TAX, "vague"), (RAIN, "lost")
    learn(reme := make("reme"), *(played(1, *e, group=n) for n, e in enumerate(attempts)), writer=scripted)
    assert [*values(reme)] == [(CAT, "Fish")]
    learn(reme, played(0, TAX, "Not in pencil"), writer=scripted)
    assert [*values(reme)] == [(CAT, "Fish")]
    assert "pencil" in reme.look_up(TAX, TAX, True)[0]
    assert "pencil" not in reme.advice(TAX) + reme.look_up(RAIN, RAIN, True)[0]
    learn(reme, played(1, TAX, "lost"), writer=scripted)
    assert "pencil" not in reme.look_up(TAX, TAX, True)[0]


@pytest.mark.parametrize(
    ("rewards", "stays"), [((1, 1, 0, 0, 0), False), ((1, 1, 1, 0, 0, 0), True), ((0,) * 4, True)]
)
def test_reme_prunes_what_does_not_help(make, rewards, stays):
    learn(reme := make("reme"), played(1, CAT, "Fish"), writer=scripted)
    learn(reme, *(played(each, CAT, "lost") for each in rewards), writer=scripted)
    assert bool(reme.store.records) == stays
