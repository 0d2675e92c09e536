"""Images in data files: the layouts that people have, and what is wrong with some."""

import base64
import io
import json
import socket

import datasets
import numpy as np
import pytest
from PIL import Image

from rlhf.cli import main
from rlhf.episode import Context, Media
from rlhf.errors import InputError
from rlhf.images import decode_image
from rlhf.planning.plan import make_plan
from rlhf.recipe.loading import load_recipe
from tests import tiny_vision
from tests.helpers import stock_processor, write_lines
from tests.tiny_vision import picture

PNG = picture(0)
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
TEXT = {"type": "text", "text": "what?"}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def plan_of(recipe, model_folder):
    (recipe.parent / "pictures").mkdir()
    (recipe.parent / "pictures/a.png").write_bytes(PNG)

    def make(rows, architecture="qwen3_vl", *more):
        file = write_lines(recipe.with_name("rows.jsonl"), *rows) if isinstance(rows, list) else rows
        settings = [f"model.path={model_folder(architecture)}", f"data.train={file}", *more]
        return make_plan(load_recipe(recipe, settings), local=True)

    return make


def only_prompt(plan):
    (prompt,) = plan.data.sample
    return Context(*plan.renderer.with_media(prompt.token_ids, prompt.task.messages))


def stock_tokens(folder, messages):
    options = {"add_generation_prompt": True, "tokenize": True}
    for part in messages[0]["content"]:
        if url := part.pop("url", None):
            part["image"] = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return np.asarray(stock_processor(folder).apply_chat_template(messages, **options)[0]).tolist()


LAYOUTS = {
    "a path": {"prompt": "what?", "image": "pictures/a.png"},
    "a list": {"prompt": "what?", "images": ["pictures/a.png"]},
    "a data URL": {"question": "what?", "image": URL},
    "verl": {"prompt": user("<image>what?"), "images": [{"image": "pictures/a.png"}]},
    "trl": {"prompt": user([{"type": "image"}, TEXT]), "images": ["pictures/a.png"]},
    "trl with plain content": {"prompt": user("what?"), "image": "pictures/a.png"},
    "transformers": {"messages": user([{"type": "image", "path": "pictures/a.png"}, TEXT])},
    "openai": {"messages": user([{"type": "image_url", "image_url": {"url": URL}}, TEXT])},
    "llava": {"conversations": [{"from": "human", "value": "<image>what?"}], "image": "pictures/a.png"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_stock_processors_tokens(plan_of, model_folder, layout):
    prompt = only_prompt(plan_of([LAYOUTS[layout]]))
    expected = stock_tokens(model_folder("qwen3_vl"), user([{"type": "image", "url": URL}, TEXT]))
    assert prompt.token_ids.tolist() == expected and [each.media.data for each in prompt.media] == [PNG]


@pytest.mark.parametrize("how", ["to_parquet", "save_to_disk"])
def test_a_column_of_the_datasets_library(plan_of, tmp_path, how):
    rows = datasets.Dataset.from_dict({"prompt": ["what?"], "images": [[{"bytes": PNG, "path": "gone.png"}]]})
    target = tmp_path / ("rows.parquet" if how == "to_parquet" else "rows")
    getattr(rows.cast_column("images", datasets.List(datasets.Image())), how)(str(target))
    assert [each.media.data for each in only_prompt(plan_of(target)).media] == [PNG]


@pytest.mark.parametrize("architecture", tiny_vision.MODELS)
def test_two_images_amid_text_get_each_familys_own_tokens(plan_of, model_folder, architecture):
    other = f"data:image/png;base64,{base64.b64encode(picture(1, (16, 40))).decode()}"
    messages = user([TEXT, {"type": "image", "url": URL}, TEXT, {"type": "image", "url": other}])
    prompt = only_prompt(plan_of([{"prompt": messages}], architecture))
    assert prompt.token_ids.tolist() == stock_tokens(model_folder(architecture), messages)
    assert len(prompt.media) == 2


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read .No such file"),
        (PNG[:200], "is broken"),
        (b"<svg/>", "is none of PNG"),
        ("huge", "has over 64,000,000 pixels. Scale it down"),
        ("thin", "the processor refuses an image of 4000 x 1"),
    ],
)
def test_a_bad_image_is_named_with_its_row(plan_of, tmp_path, content, message):
    if sizes := {"huge": (9000, 9000), "thin": (4000, 1)}.get(content):
        content = saved(Image.new("1", sizes))
    if content:
        (tmp_path / "b.png").write_bytes(content)
    with pytest.raises(InputError, match=f"rows.jsonl line 2: .*{message}"):
        plan_of([LAYOUTS["a path"], {"prompt": "what?", "image": "b.png"}])


@pytest.mark.parametrize(
    ("row", "architecture", "message"),
    [
        (LAYOUTS["a path"], "llama", "vision-language model"),
        ({"prompt": "<image><image>what?", "image": "pictures/a.png"}, "qwen3_vl", "1 images.* 2 places"),
        ({"prompt": user([{"type": "image"}, TEXT])}, "qwen3_vl", "0 images.* 1 places"),
        ({"prompt": "what?", "image": 3}, "qwen3_vl", "is no image"),
    ],
)
def test_images_that_do_not_fit_are_refused(plan_of, row, architecture, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        plan_of([row], architecture)


def test_an_address_is_not_fetched(plan_of):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        for row in ({"prompt": "what?", "image": url}, {"prompt": user([{"type": "image", "url": url}])}):
            with pytest.raises(InputError, match="none is fetched"):
                plan_of([row])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_placeholder_in_the_text_is_no_image(plan_of):
    prompt = only_prompt(plan_of([{"prompt": "what is <|image_pad|>?", "image": "pictures/a.png"}]))
    assert len(prompt.media) == 1


def test_a_misspelt_processor_setting_is_refused(plan_of):
    with pytest.raises(InputError, match=r"no 'do_image_spliting'.*do_image_splitting"):
        plan_of([LAYOUTS["a path"]], "smolvlm", "model.processor_kwargs={do_image_spliting: true}")


def test_a_changed_image_changes_the_datas_fingerprint(plan_of, tmp_path):
    rows = [{"prompt": "what?", "image": "a.png"}]
    found = []
    for seed in (0, 1):
        (tmp_path / "a.png").write_bytes(picture(seed))
        found.append(plan_of(rows).data_fingerprint())
    assert found[0] != found[1]


def test_an_image_is_seen_as_a_viewer_shows_it():
    upright = Image.open(io.BytesIO(PNG))
    (exif := Image.Exif())[0x0112] = 6
    turned = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(decode_image(Media(turned)), upright)
    clear, deep = Image.new("RGBA", (2, 2), (0, 0, 0, 0)), Image.new("I;16", (2, 2), 257 * 100)
    assert [decode_image(Media(saved(e))).getpixel((0, 0)) for e in (clear, deep)] == [(255,) * 3, (100,) * 3]


def test_the_data_command_shows_where_each_image_stands_and_finds_a_missing_one(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(PNG)
    file = write_lines(
        tmp_path / "rows.jsonl", *({"prompt": "what?", "image": n} for n in ("a.png", "b.png"))
    )
    assert main(["data", str(file)]) != 0 and "line 2: the image" in capsys.readouterr().err
    (tmp_path / "b.png").write_bytes(PNG)
    assert main(["data", str(file)]) == 0
    expected = {"role": "user", "content": "<image>what?", "images": [str(tmp_path / "a.png")]}
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == {"messages": [expected]}
