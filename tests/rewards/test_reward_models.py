import json

import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.helpers import episodes_of, refusal, stock_classifier, train
from tests.tiny import save_classifier


def scored_episodes(recipe, reward, *overrides):
    train(
        recipe, f"rewards=[{json.dumps(reward)}]", "train.steps=1", "train.microbatch_tokens=100", *overrides
    )
    return episodes_of(recipe, 1)


def alone(model, folder, text, **options):
    return model(
        **transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", **options)
    ).logits[0]


@pytest.mark.parametrize(
    ("problem_type", "reads", "chat"),
    [
        (None, "conversation", "auto"),
        (None, "conversation", "false"),
        ("multi_label_classification", "response", "auto"),
    ],
)
def test_an_encoder_gives_a_labels_probability(recipe, tmp_path, problem_type, reads, chat):
    labels = {"id2label": {0: "BAD", 1: "GOOD", 2: "OTHER"}, "problem_type": problem_type}
    folder = save_classifier(tmp_path / "judge", "bert", **labels)
    model, reward = stock_classifier(folder), {"model": str(folder), "label": "GOOD", "reads": reads}
    for episode in scored_episodes(recipe, reward, f"data.chat_template={chat}"):
        texts = [message["content"] for message in episode["messages"]]
        logits = alone(
            model, folder, texts[1] if reads == "response" else ("\n" * (chat == "auto")).join(texts)
        )
        expected = (logits.sigmoid() if problem_type else logits.softmax(-1))[1].item()
        assert episode["components"] == {"judge": pytest.approx(expected, abs=1e-5)}


@pytest.mark.parametrize(("padding", "as_adapter"), [(None, False), (tiny.EOS, False), (tiny.EOS, True)])
def test_a_decoder_scores_each_chat_as_it_would_alone(recipe, tmp_path, padding, as_adapter):
    template = "{% for m in messages %}{{ m.content }}*{% endfor %}</s>"
    folder = save_classifier(tmp_path / "judge", "llama", template, num_labels=1, pad_token_id=padding)
    model, path = stock_classifier(folder), folder
    if as_adapter:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        ).eval()
        model.score.modules_to_save.default.weight.data.normal_()
        model.save_pretrained(path := tmp_path / "adapter")
    for episode in scored_episodes(recipe, {"model": str(path)}):
        text = "".join(f"{message['content']}*" for message in episode["messages"]) + "</s>"
        assert episode["reward"] == pytest.approx(
            alone(model, folder, text, add_special_tokens=False).item(), abs=1e-4
        )


def test_our_own_reward_model_reads_episodes_as_it_was_trained(recipe, offline):
    final = offline("reward_model")
    model, tokenizer = stock_classifier(final, num_labels=1), tiny.make_tokenizer()
    for episode in scored_episodes(recipe, {"model": str(final)}):
        expected = model(
            **tokenizer.apply_chat_template(episode["messages"], return_tensors="pt")
        ).logits.item()
        assert episode["reward"] == pytest.approx(expected, abs=1e-4)


def test_an_episode_too_long_for_the_model_is_unscored_and_not_cut(recipe, tmp_path):
    folder = save_classifier(tmp_path / "judge", "bert", num_labels=1, max_position_embeddings=22)
    errors = {
        episode["error"]
        for episode in scored_episodes(recipe, {"model": str(folder)}, "guards.max_unscored_share=1")
    }
    assert None in errors and any("reads 1 to 22 tokens" in str(error) for error in errors)


def test_models_without_a_trained_head_and_wrong_labels_are_refused(recipe, tmp_path, model_folder, offline):
    judge, headless = (
        save_classifier(tmp_path / name, "bert", id2label={0: "BAD", 1: "GOOD"}) for name in "ab"
    )
    weights = load_file(judge / "model.safetensors")
    save_file(
        {key: each for key, each in weights.items() if "classifier" not in key},
        headless / "model.safetensors",
    )
    peft.get_peft_model(stock_classifier(judge), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    cases = [
        ({"model": model_folder()}, "has no trained head"),
        ({"model": offline("sft")}, "has no trained head"),
        ({"model": offline("value_model")}, "has no trained head"),
        ({"model": tmp_path / "adapter"}, "has no trained head"),
        ({"model": headless, "label": "GOOD"}, "has no trained classifier.bias"),
        ({"model": judge}, "Choose one with 'label'"),
        ({"model": judge, "label": "good"}, "Did you mean 'GOOD'?"),
        ({"model": judge, "label": "GOOD", "placement": "backbone"}, "Only a reward model trained by rlhf"),
        ({"model": offline("reward_model"), "label": "GOOD"}, "Remove 'label'"),
        ({"model": offline("reward_model"), "reads": "response"}, "Remove 'reads'"),
    ]
    for reward, message in cases:
        assert message in refusal(recipe, f"rewards=[{json.dumps(reward, default=str)}]")


def test_a_classifiers_adapter_for_another_base_is_refused(recipe, tmp_path):
    base = save_classifier(tmp_path / "base", "llama", num_labels=1)
    peft.get_peft_model(stock_classifier(base), peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(
        tmp_path / "judge"
    )
    save_classifier(base, "llama", num_labels=1, num_hidden_layers=1)
    assert "made for another base" in refusal(recipe, f"rewards=[{{model: {tmp_path}/judge}}]")
