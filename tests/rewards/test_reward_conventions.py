"""Functions written for verl, TRL and OpenRLHF run unchanged."""

from dataclasses import replace

import pytest

from rlhf.data.chat import Renderer
from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.recipe.data import TemplateSettings
from rlhf.rewards.scorer import check_rewards
from tests import helpers, tiny
from tests.scoring import TASK, episodes_of, reward, rewards_of, score, score_episodes

CHAT = [{"role": "user", "content": "6*7?"}]
VERL_ROW = {
    "data_source": "openai/gsm8k",
    "prompt": CHAT,
    "answer": "a worked solution",
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {"index": 5},
    "score": 9,
}
VERL = Task("id", CHAT, "a worked solution", "openai/gsm8k", VERL_ROW, "train.parquet row 1")
CSV = Task("id", "6*7?", "42", "train", {"Question": "6*7?", "Answer": "42"}, "train.csv line 2")


def renderer_with(template=tiny.TEMPLATE):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    return Renderer(tokenizer, TemplateSettings())


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("parameters", "body", "settings"),
    [
        (
            "data_source, solution_str, ground_truth, extra_info=None, **kwargs",
            "(data_source, extra_info, kwargs, solution_str) == ('openai/gsm8k', INFO, {}, ground_truth)",
            {},
        ),
        ("solution_str, ground_truth, **kwargs", "kwargs['extra_info'] and solution_str == ground_truth", {}),
        (
            "solution_str, ground_truth, method='strict', score=1.0",
            "score * (solution_str == ground_truth)",
            {},
        ),
        ("model_output, ground_truth, timeout_score=0", "model_output == ground_truth", {}),
        ("completion, test_cases, continuous=False", "(completion == test_cases, 'details')", {}),
        ("task, text, reference, info", "(task, info) == ('openai/gsm8k', INFO) and text == reference", {}),
        ("data_source, response, ground_truth", "response == ground_truth", {}),
        ("text, truth=None", "text == truth", {}),
        ("text, truth, extra_info", "extra_info == INFO and text == truth", {}),
        ("task, solution_str, ground_truth=None", "solution_str == ground_truth", {}),
        ("*args", "len(args) == 4 and args[1] == args[2]", {"written_for": "verl"}),
        ("data_source, solution_str, ground_truth, n", "n * (solution_str == '42')", {"options": {"n": 1}}),
        (
            "data_sources, solution_strs, ground_truths, extra_infos",
            "[extra_infos == [INFO] * 2 and a == b for a, b in zip(solution_strs, ground_truths)]",
            {},
        ),
        (
            "solution_strs, **kwargs",
            "[{'score': a == kwargs['ground_truths'][0]} for a in solution_strs]",
            {},
        ),
    ],
)
def test_verl(tmp_path, prefix, parameters, body, settings):
    info = {"index": 5, "num_turns": 2, "rollout_reward_scores": {}}
    source = f"INFO = {info}\n{prefix}def compute_score({parameters}): return {body}"
    assert rewards_of(reward(tmp_path, source, "compute_score", **settings), ["42", "7"], task=VERL) == [1, 0]


def test_a_dict_gives_its_score_and_logs_its_other_numbers(tmp_path):
    source = """
        def score(solution_str, ground_truth, extra_info):
            extras = {"acc": True, "pred": "17", "the length": 3, "odd": float("nan")}
            return {solution_str: -1.0, "truth": ground_truth, "turns": extra_info["num_turns"], **extras}
    """
    rewards = [reward(tmp_path, source, weight=2, options={"ground_truth": 8})]
    fine, keyless = score(rewards, ["score", "reward"])
    assert fine.reward == -2 and "has no 'score'" in keyless.error
    extras = {"score/acc": 1, "score/the_length": 3, "score/truth": 8, "score/turns": 2}
    assert fine.components == {"score": -1} | extras


@pytest.mark.parametrize("inline", [True, False], ids=["inline", "process"])
def test_trl_gets_every_column_and_a_whole_group(tmp_path, inline):
    source = """
        async def score(prompts, completions, completion_ids, log_metric, **kwargs):
            assert prompts == [[{"role": "user", "content": "6*7?"}]] * 2
            assert completions == [[{"role": "assistant", "content": text}] for text in ("a", "bc")]
            assert completion_ids == [[4, 2], [5, 6, 2]] and type(completion_ids[0][0]) is int
            state, log_extra = kwargs.pop("trainer_state"), kwargs.pop("log_extra")
            assert (state.global_step, state.max_steps) == (7, 20)
            assert kwargs == {"episode": [4, 4], "hint": [None, None]}
            log_metric("share", 0.5)
            log_extra(column="size", values=[1, 2])
            log_extra("parsed", ["a", "bc"])
            return [3, None]
    """
    task = replace(VERL, row={"prompt": CHAT, "completion": "42", "episode": 4, "hint": None})
    groups = [episodes_of(["a", "bc"], task, renderer_with(), group) for group in (0, 1)]
    shuffled = [groups[1][1], groups[0][0], groups[1][0], groups[0][1]]
    score_episodes([reward(tmp_path, source)], shuffled, inline, task)
    for first, second in groups:
        assert (first.reward, first.components) == (3, {"score": 3, "score/share": 0.5, "score/size": 1})
        assert (second.reward, second.error) == (None, "every reward returned None")


@pytest.mark.parametrize(
    ("parameters", "test", "settings"),
    [
        ("completions, answer, **kwargs", "c.strip() == answer[0] == kwargs['Answer'][0]", {}),
        ("completions, solution, **kwargs", "re.fullmatch(solution[0], c) is not None", {}),
        ("completions, solution=None, **kwargs", "c in (solution or ())", {}),
        ("completions, question", "c[0]['content'] == '42' and question == ['6*7?'] * 3", {}),
        ("prompts, completions", "c[-1].get('content') == '42' and prompts[0][-1]['role'] == 'user'", {}),
        ("prompts, completions", "isinstance(c, str) and c[0] + c[1:] == '42' and prompts[0] == '6*7?'", {}),
        ("completions, n=0", "n * (json.dumps(c) == '\"42\"')", {"options": {"n": 1}}),
        ("**kwargs", "c == '42'", {"written_for": "trl"}),
    ],
)
def test_trl_on_text_may_read_completions_as_text_or_as_messages(tmp_path, parameters, test, settings):
    completions = "completions" if "completions" in parameters else "kwargs['completions']"
    source = f"import json, re\ndef score({parameters}): return [{test} for c in {completions}]"
    assert rewards_of(reward(tmp_path, source, **settings), ["42", "7", ""], task=CSV) == [1, 0, 0]


def test_a_bad_batch_costs_only_its_group_and_a_bad_value_only_its_episode(tmp_path):
    first = "def first(response): return 1 / (response != 'failed')"
    source = """
        def score(completions):
            return {"short": [1], "scalar": 1, "nan": [float("nan"), len(completions)]}[completions[0]]
    """
    groups = [["raise", ""], ["short", ""], ["scalar", ""], ["failed", "nan", ""]]
    episodes = [each for n, group in enumerate(groups) for each in episodes_of(group, group=n)]
    *failed, fine = score_episodes([reward(tmp_path, first, "first"), reward(tmp_path, source)], episodes)
    causes = [*["KeyError"] * 2, *["not a list of 2"] * 4, "ZeroDivisionError", "returned nan"]
    assert all(
        each.reward is None and cause in each.error for each, cause in zip(failed, causes, strict=True)
    )
    assert fine.reward == 1 + 2


@pytest.mark.parametrize(
    ("parameters", "result", "settings"),
    [
        (
            "queries, prompts, labels, **kwargs",
            "{'rewards': torch.tensor(right(queries, prompts, labels))}",
            {},
        ),
        ("queries, prompts, labels", "{'rewards': right(queries, prompts, labels)[0]}", {}),
        ("queries, prompts", "torch.tensor(right(queries, prompts, ['42']))", {}),
        ("queries, prompts", "torch.tensor([right(queries, prompts, ['42'])])", {}),
        ("texts, prompts, answers, /", "right(texts, prompts, answers)", {}),
        ("a, b, c", "list(torch.tensor(right(a, b, c)))", {"written_for": "openrlhf"}),
    ],
)
def test_openrlhf(tmp_path, parameters, result, settings):
    source = f"""
        import torch
        def right(queries, prompts, labels):
            assert prompts == ["<s>u:6*7?<end>a:"]
            return [float(q[len(p):] == label + "<end>") for q, p, label in zip(queries, prompts, labels)]
        def reward_func({parameters}): return {result}
    """
    one = reward(tmp_path, source, "reward_func", **settings)
    assert rewards_of(one, ["42", "7"], task=CSV, renderer=renderer_with()) == [1, 0]


def test_openrlhf_logs_are_kept_and_episodes_need_no_tokens(tmp_path):
    source = """
        import numpy
        def score(queries, prompts, labels):
            assert queries[0][len(prompts[0]):] == "hi<end>"
            return {"rewards": [2], "scores": numpy.ones(1), "extra_logs": {"a": numpy.float32(3), "b": [4]}}
    """
    (episode,) = episodes_of(["hi"])
    episode.sequences = []
    score_episodes([reward(tmp_path, source)], [episode])
    assert (episode.reward, episode.components) == (
        2,
        {"score": 2, "score/scores": 1, "score/a": 3, "score/b": 4},
    )


def test_our_own_convention_can_be_stated(tmp_path):
    task = replace(TASK, row={"completions": 5})
    one = reward(tmp_path, "def score(completions): return completions", written_for="rlhf")
    assert rewards_of(one, [""], task=task) == [5]


@pytest.mark.parametrize(
    ("awaited", "earlier", "prefill"),
    [("a:", "a:", ""), ("a:<think>\n", "a:", "<think>\n"), ("a:<think>", "a:</think>", "<think>")],
)
def test_clean_text_raw_text_and_prefill_are_on_offer(tmp_path, awaited, earlier, prefill):
    template = (
        "{% for m in messages %}{{ 'u:' if m.role == 'user' else " + repr(earlier) + " }}{{ m.content }}<end>"
        "{% endfor %}{% if add_generation_prompt %}{{ " + repr(awaited) + " }}{% endif %}"
    )
    expected = (prefill, "so 42", "so 42<end>")
    source = f"""
        def single(prefill, response, raw_response):
            return (prefill, response, raw_response) == {expected}
        def batch(completions, prefill, raw_response):
            return [each == {expected} for each in zip(prefill, completions, raw_response)]
    """
    rewards = [reward(tmp_path, source, "single"), reward(tmp_path, source, "batch")]
    assert score(rewards, ["so 42"], renderer=renderer_with(template))[0].reward == 2


def test_only_what_is_named_is_decoded_or_sent(tmp_path):
    (episode,) = episodes_of(["hi"])
    source = "def score(**kwargs): return 'episode' not in kwargs and kwargs['level']"
    batch = "def batch(completions, **kwargs): return [1]"
    rewards = [reward(tmp_path, source), reward(tmp_path, batch, "batch")]
    assert score_episodes(rewards, [episode], renderer="would fail if it were used")[0].reward == 4


def test_a_function_that_needs_answers_is_refused_on_rows_without_any(tmp_path):
    one, bare = reward(tmp_path, "def score(completions, solution): ..."), replace(TASK, answer=None)
    check_rewards([one], [[bare, TASK]])
    with pytest.raises(InputError, match="needs an answer"):
        check_rewards([one], [[TASK], [bare]])


def test_a_trl_function_trains(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(completions, answer, trainer_state, log_metric, **kwargs):\n"
        "    log_metric('step', trainer_state.global_step)\n"
        "    log_metric('group', len(answer))\n"
        "    return [len(set(each[0]['content'])) for each in completions]\n"
    )
    metrics = helpers.train(recipe, "train.steps=2", "eval=null")[-1]
    assert (metrics["reward/component/score/step"], metrics["reward/component/score/group"]) == (1, 4)
    for episode in helpers.episodes_of(recipe, 2):
        assert episode["reward"] == len(set(episode["messages"][-1]["content"]))


def test_a_parameter_finds_a_column_with_a_space(tmp_path):
    one = reward(tmp_path, "def score(hint_text, top_mark=0): return len(hint_text) + int(top_mark)")
    assert rewards_of(one, [""], task=replace(TASK, row={"Hint Text": "ab", "Top Mark": "3"})) == [5]


def test_verl_gets_the_number_of_a_worked_solution(tmp_path):
    one = reward(tmp_path, "def score(solution_str, ground_truth): return solution_str == ground_truth")
    assert rewards_of(one, ["-1250", "50"], task=replace(CSV, answer="-25*50\n#### -1,250")) == [1, 0]


def test_a_system_column_leaves_a_completion_text(tmp_path):
    task = replace(CSV, prompt=[{"role": "system", "content": "s"}, *CHAT], row=CSV.row | {"system": "s"})
    one = reward(tmp_path, "def score(completions): return [len(c + c[0]['content']) for c in completions]")
    assert rewards_of(one, ["abc"], task=task) == [6]
