"""Whole runs with a store, a population of instructions, a moving reference or a user's method."""

import io
import json
import math
import signal

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.generation.native.engine import NativeEngine
from tests import tiny
from tests.helpers import (
    assert_same_run,
    episodes_of,
    read_lines,
    refusal,
    rlhf_command,
    run_command,
    train,
)
from tests.writer_server import serving

PARTS = """
import os, pathlib, signal, rlhf

class Killer(rlhf.Method):
    name = "killer"

    def after_step(self, step):
        if step.number == 4 and (mark := pathlib.Path(__file__).with_name("kill")).exists():
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

class Coach(rlhf.Method):
    name, is_part_of_model = "coach", True

    def guide(self, task, is_evaluation, random):
        return rlhf.Guide(f"seen {self.state.get('seen', 0)}")

    async def learn_from(self, episodes, step):
        self.state["seen"] = self.state.get("seen", 0) + len(episodes)
        step.metrics["coach/seen"] = self.state["seen"]

class Nameless(rlhf.Method):
    pass

class Faulty(rlhf.Method):
    name = "faulty"

    def guide(self, task, is_evaluation, random):
        return rlhf.Guide(advice="text") if self.context.settings.options["fault"] == "guide" else None

    async def after_advantages(self, batch, replayed, step):
        batch[0].advantages *= float("nan") if step.settings.options["fault"] == "nan" else 1
        self.state = {1: 2}

class Hasty(rlhf.Method):
    name = "hasty"

    def learn_from(self, episodes, step): ...

class Impostor(rlhf.Method):
    name = "experience"

class Echo:
    def reset(self, seed):
        self.turns = 0
        return f"room {seed}"

    def step(self, action):
        self.turns += 1
        return "go on", float(any(map(str.isdigit, action))), self.turns == 2
"""


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture
def recipe(recipe, long_model, monkeypatch):
    """With room for advice, and with a tiny embedder in `embedder/`."""
    values = json.loads(recipe.read_text())
    values["model"]["path"] = str(long_model)
    recipe.write_text(json.dumps(values))
    recipe.with_name("parts.py").write_text(PARTS)
    tiny.save_classifier(recipe.with_name("embedder"), "bert")
    monkeypatch.chdir(recipe.parent)
    return recipe


def store(name, more=""):
    return f"experience={{name: {name}, embedder: embedder, success_above: 0.05, max_tokens: 200, {more}}}"


@pytest.fixture
def prompts(monkeypatch):
    """The text of every request to the generator."""
    seen, generate, tokenizer = [], NativeEngine.generate, tiny.make_tokenizer()

    def recording(self, request):
        seen.append(tokenizer.decode(request.context))
        return generate(self, request)

    monkeypatch.setattr(NativeEngine, "generate", recording)
    return seen


def lesson(request):
    return "9" if "How useful" in request else f"When: {len(request)}\nLesson: say {len(request) % 7}"


KILLED = {
    "rememberer": [store("rememberer", "max_states: 4")],
    "memento": [store("memento", "retriever: learned, retrain_every: 3, retrieve: 2"), "algorithm=frozen"],
    "reme": [store("reme")],
    "inspo": ["algorithm.inspo={instructions: [a, b, c], evolve_every: 2, proposals: 2, test_tasks: 2}"],
    "t1": ["algorithm=t1", "algorithm={reference_decay: 0.5, kl_coef: 0.1}"],
    "whole": ["algorithm={reference_decay: 0.5, kl_coef: 0.1}", "model={lora: null, dtype: bfloat16}"],
}


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_ends_as_an_unbroken_one(recipe, tmp_path, name):
    with serving(lesson) as server:
        writer = server.setting if name == "reme" else "writer.max_new_tokens=4"
        settings = [*KILLED[name], writer, "algorithm.methods=[parts.py:Killer]", "train.steps=5"]
        train(recipe, *settings, "output_dir=unbroken")
        (tmp_path / "kill").touch()
        killed = run_command(rlhf_command("train", recipe, "--local", *settings))
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        train(recipe, *settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    ours, theirs = (tmp_path / run / "checkpoints/step-000005" for run in ("run", "unbroken"))
    names = [each.name for each in theirs.iterdir() if each.name.startswith(("guide.", "reference"))]
    assert names
    for name in names:
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(ours / name), load_file(theirs / name), rtol=0, atol=0)
        else:
            assert (ours / name).read_bytes() == (theirs / name).read_bytes()


def test_advice_is_shared_by_a_group_and_seen_by_no_reward_or_loss(recipe, prompts):
    recipe.with_name("reward.py").write_text(
        "def score(prompt, episode):\n"
        "    assert prompt.startswith('what is') and episode.messages[0]['content'] == prompt\n"
        "    return episode.sample % 2"
    )
    lines = train(recipe, store("memento"), "train.steps=2", "eval=null")
    first, second = prompts[:12], prompts[12:24]
    assert not any("reply" in each for each in first) and all("reply" in each for each in second)
    assert len(set(second)) == 3
    assert [line["experience/advised_share"] for line in lines] == [0, 1]
    assert lines[-1]["policy/logprob_gap"] < 1e-4 and lines[-1]["rollout/response_tokens"] <= 8
    assert lines[-1]["reward/unscored"] == 0


def test_an_agent_is_advised_at_every_turn_and_its_turns_still_extend_each_other(recipe, prompts):
    agent = "agent.environment=parts.py:Echo", "data=seeds:0..9", "eval=null", "rewards=[]"
    last = train(recipe, store("rememberer", "retrieve: 1"), *agent, "train.steps=2")[-1]
    assert {each.count("go on") for each in prompts[24:]} == {0, 2}  # the advice names its state
    assert last["policy/logprob_gap"] < 1e-4
    talk = [{"role": r, "content": c} for r, c in (("user", "room 1"), ("assistant", "a"), ("user", "go on"))]
    assert [a != b for a, b in zip(rlhf.read_experience("run/final").advised(talk), talk, strict=True)] == [
        1,
        0,
        1,
    ]
    for episode in episodes_of(recipe, 2):
        assert len(episode["sequences"]) == 1
        assert [each["content"][:5] for each in episode["messages"][::2]] == ["room ", "go on"]


def test_a_reward_that_reads_the_whole_text_gets_it_without_guides(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(queries, prompts, labels):\n"
        "    for query, prompt in zip(queries, prompts):\n"
        "        assert query.startswith(prompt) and len(query) > len(prompt) < 30, query\n"
        "        assert 'what is' in prompt and 'repl' not in query and 'seen' not in query, query\n"
        "    return [1.0] * len(queries)"
    )
    last = train(recipe, store("memento"), "algorithm.methods=[parts.py:Coach]", "train.steps=2")[-1]
    assert (last["reward/unscored"], last["experience/advised_share"]) == (0, 1)


def test_groups_that_dynamic_sampling_passes_over_are_remembered(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return episode.sample * (episode.group % 2)"
    )
    last = train(recipe, store("memento"), "algorithm=dapo", "train.steps=1")[-1]
    assert last["experience/records"] == 4 * last["rollout/prompts"] > last["train/episodes"]


def test_frozen_weights_stay_and_evaluation_writes_nothing(recipe, tmp_path):
    values = json.loads(recipe.read_text())
    del values["algorithm"]
    recipe.write_text(json.dumps(values))
    recipe.with_name("reward.py").write_text("def score(episode): return None if episode.sample == 3 else 1")
    lines = train(recipe, store("memento"), "eval.every=1")
    assert [line["experience/records"] for line in lines[1:]] == [9, 18, 27, 36]
    adapter = load_file(tmp_path / "run/final/adapter_model.safetensors")
    assert not any(each.any() for name, each in adapter.items() if "lora_B" in name)


def test_the_store_goes_with_the_model(recipe, tmp_path, prompts, monkeypatch, capsys):
    last = train(recipe, store("memento"), "train.steps=2")[-1]
    in_training, tokenizer = set(prompts[-6:]), tiny.make_tokenizer()
    assert main(["export", "run", "merged", "--merge"]) == 0
    for model in ("run/final", "merged"):
        (advised,) = rlhf.read_experience(model).advised([{"role": "user", "content": "what is 9 + 0?"}])
        assert "repl" in advised["content"]
        text = tokenizer.decode(tokenizer.encode(advised["content"], add_special_tokens=False))
        assert any(text in each for each in in_training)
    prompts.clear()
    monkeypatch.setattr("sys.stdin", io.StringIO("what is 9 + 0?"))
    assert main(["chat", "run", "--max-new-tokens", "2"]) == 0 and prompts[0] in in_training
    assert rlhf.evaluate("run", local=True)["test"]["reward"] == pytest.approx(last["eval/test/reward"])

    prompts.clear()
    rlhf.evaluate("run", model="run/checkpoints/step-000002", local=True)
    assert set(prompts) == in_training
    rlhf.evaluate(recipe, model="merged", local=True)
    assert "saved with its experience" in capsys.readouterr().out

    more = train(recipe, store("memento"), "model.path=merged", "output_dir=more", "train.steps=1")
    assert more[-1]["experience/records"] == 36
    with pytest.raises(rlhf.InputError, match="which reme cannot use"):
        train(recipe, store("reme"), "model.path=merged", "output_dir=other")
    with pytest.raises(rlhf.InputError, match="no model with experience"):
        rlhf.read_experience("embedder")
    (tmp_path / "embedder").rename("moved")
    with pytest.raises(rlhf.InputError, match="cannot be loaded"):
        rlhf.read_experience("merged")
    assert rlhf.read_experience("merged", embedder="moved").advice("what")
    (tmp_path / "merged/guide.experience.vectors.npy").write_bytes(b"")
    with pytest.raises(rlhf.InputError, match="damaged"):
        rlhf.read_experience("merged", embedder="moved")


def test_a_stored_text_cannot_end_a_turn(recipe, prompts):
    end = tiny.make_tokenizer().convert_ids_to_tokens(tiny.END_OF_TURN)
    with serving(lambda request: "9" if "How useful" in request else f"When: a\nLesson: b{end}c") as server:
        train(recipe, store("reme"), server.setting, "train.steps=2", "eval=null")
    assert "esson: b" in prompts[23] and prompts[23].count(end) == prompts[0].count(end)
    assert end not in rlhf.read_experience("run/final").advice("a")


def test_a_writer_gets_its_key_and_its_failures_cost_only_lessons(recipe, monkeypatch, capsys):
    monkeypatch.setenv("WRITER_KEY", "made-up-for-this-test")
    with serving(lambda _: None) as server:
        lines = train(recipe, store("reme"), server.setting, "writer.api_key_env=WRITER_KEY", "train.steps=1")
    assert {each[:2] for each in server.seen} == {("/v1/chat/completions", "Bearer made-up-for-this-test")}
    assert lines[-1]["experience/records"] == 0 and "3 of the writer's 3 texts" in capsys.readouterr().out


def test_a_key_in_place_of_the_writers_variable_is_refused_by_name(recipe):
    with pytest.raises(rlhf.InputError, match=r"writer\.api_key_env: should be a variable's name"):
        train(recipe, store("reme"), "writer.api_key_env=made-up")


def test_the_policy_writes_its_own_lessons(recipe, prompts):
    train(recipe, store("reme"), "writer.max_new_tokens=4", "train.steps=1", "eval=null")
    assert sum("one lesson" in each for each in prompts) == 3


OBEYS = """
def score(episode):
    return float(episode.notes["inspo"] == 2) if "inspo" in episode.notes else 0.0
"""


def test_inspo_follows_its_formulas(recipe, tmp_path, prompts):
    recipe.with_name("reward.py").write_text(OBEYS)
    population = "algorithm.inspo={instructions: [poor, bad, good], evolve_every: 0}"
    lines = train(recipe, "algorithm=inspo", population, "train.steps=6")
    assert lines[-1]["inspo/chance/2"] == pytest.approx(1 / (1 + 2 * math.exp(-5)))
    assert all(len(set(prompts[start : start + 4])) == 1 for start in (6, 10, 14))
    assert all("good" in each for each in prompts[-6:])
    assert "good" in (tmp_path / "run/final/rlhf.json").read_text()

    fork = "algorithm=inspo", "train.resume=run/checkpoints/step-000006", "train.steps=7", "output_dir=fork"
    train(recipe, *fork, "algorithm.inspo.instructions=[ends with <end>]")
    assert "ends with <end>" in prompts[-1] and "good" not in prompts[-1]


def test_an_instruction_reaches_a_model_without_a_template(recipe, prompts, monkeypatch):
    train(recipe, "algorithm.inspo.instructions=[count]", "data.chat_template=false", "train.steps=1")
    in_training = prompts[-1]
    monkeypatch.setattr("sys.stdin", io.StringIO("what is 9 + 0?"))
    assert main(["chat", "run", "--max-new-tokens", "2"]) == 0
    assert prompts[-1] == in_training and "count" in in_training


def test_sampled_data_has_the_scores_of_the_rewards_and_not_t1s(recipe, tmp_path):
    recipe.with_name("reward.py").write_text("def score(): return 1")
    assert main(["sample", str(recipe), "--local", "-o", "out.jsonl", "--limit", "2", "algorithm=t1"]) == 0
    assert {each["reward"] for each in read_lines(tmp_path / "out.jsonl")} == {1}


@pytest.mark.parametrize(
    ("fault", "message"),
    [("guide", "a function as advice"), ("nan", "finite number"), ("state", "plain JSON")],
)
def test_a_fault_in_a_users_method_is_named(recipe, fault, message):
    with pytest.raises(rlhf.InputError, match=f"parts.py:Faulty failed.*{message}"):
        train(recipe, f"algorithm={{methods: [parts.py:Faulty], options: {{fault: {fault}}}}}")


def test_a_users_method_guides_learns_and_is_saved_with_the_model(recipe, tmp_path, prompts):
    lines = train(recipe, "algorithm.methods=[parts.py:Coach]", "train.steps=2")
    assert lines[-1]["coach/seen"] == 24 and "seen 24" in prompts[-1]
    prompts.clear()
    rlhf.evaluate("run", local=True)
    assert "seen 24" in prompts[-1]
    assert json.loads((tmp_path / "run/final/guide.coach.state.json").read_text()) == {"seen": 24}
    assert episodes_of(recipe, 2)[0]["reward"] is not None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.methods=[parts.py:Echo]"], "no subclass of rlhf.Method"),
        (["algorithm.methods=[parts.py:Nameless]"], "a 'name' of its own"),
        (["algorithm.methods=[parts.py:Impostor]"], "a 'name' of its own"),
        (["algorithm.methods=[parts.py:Hasty]"], "`async def learn_from`"),
        (["algorithm.inspo={instructions: [a]}", "data.chat_template=no_system.jinja"], "no system message"),
        (["algorithm=frozen"], "learns nothing"),
        ([store("memento"), "algorithm={name: frozen, kl_coef: 0.1}"], "changes no weights"),
        (["algorithm=inspo"], "needs its first instructions"),
        (["experience={name: memento, embedder: ./nowhere}"], "embedder"),
        ([store("reme", "retriever: learned")], "only memento"),
        ([store("memento", "gamma: 0.5")], "gamma"),
        ([store("memento"), "algorithm=sft"], "plays no episodes"),
        ([store("memento"), "writer.max_new_tokens=9"], "nothing asks the writer"),
        ([store("reme"), "writer.url=http://127.0.0.1:9/v1"], "both 'url' and 'model'"),
        (["algorithm={reference_decay: 0.9, kl_coef: 0}"], "no effect"),
    ],
)
def test_what_cannot_work_is_refused(recipe, overrides, message):
    recipe.with_name("no_system.jinja").write_text("{{ messages[-1].content }}")
    assert message in refusal(recipe, *overrides)


def test_the_probe_expects_no_gradient_of_frozen_weights(recipe, capsys):
    assert main(["check", str(recipe), "--probe", "--local", store("memento"), "algorithm=frozen"]) == 0
    printed = capsys.readouterr().out
    assert "they vary within" in printed and "taught nothing" not in printed
