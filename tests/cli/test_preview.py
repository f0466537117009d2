import base64
import html.parser

import av
import numpy as np
import pytest

import grain_robot as gr
from grain_robot.codecs import images
from grain_robot.sample_data.rlds import write_rlds
from tests.support import having
from tests.writers import pictures


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def test_the_page_shows_exactly_the_batch(data, cli, tmp_path):
    arguments = "--config", "droid", "--config.batch_size=6", "--config.seed=4", "--batch", 11
    assert cli("preview", data.droid, *arguments, "--out", tmp_path / "x.html").code == 0
    page, batch = (
        Page(tmp_path / "x.html"),
        gr.make_loader(having(gr.configs.droid(data.droid), batch_size=6, seed=4)).batch(11),
    )
    shown = [
        images.decode_any_size(base64.b64decode(tag["src"].partition(",")[2]), 3, np.dtype("u1"))
        for tag in page.all("img")
    ]
    assert (shown[::2] == batch["observation"]["image"]).all() and (
        shown[1::2] == batch["observation"]["wrist_image"]
    ).all()
    assert len(page.all("polyline")) == 6 * 8 and len(page.all("rect")) == (~batch["masks"]["actions"]).sum() > 0
    for episode, step, prompt in zip(batch["origin"]["episode"], batch["origin"]["step"], batch["prompt"], strict=True):
        assert f"dataset 0, episode {episode}, step {step}" in page.text and prompt in page.text


@pytest.mark.parametrize("name", ["pusht", "umi", "minestudio", "lerobot"])
def test_a_path_alone_gives_a_self_contained_page(data, cli, tmp_path, name):
    assert cli("preview", getattr(data, name), "--out", tmp_path / "x.HTML").code == 0
    page = Page(tmp_path / "x.HTML")
    assert page.all("img") and page.all("polyline") and len(page.all("section")) == 8
    assert all(tag.get("src", "data:").startswith("data:") and "href" not in tag for _, tag in page.tags)


def test_dataset_text_stays_text(cli, tmp_path):
    text = "</dd><script>alert(1)</script>\x1b[2J"
    episode = {"steps/instruction": [text], "steps/action/<img src=x>": np.zeros((1, 2))}
    root = write_rlds(tmp_path / "<b>", "x", {"train": [[episode]]})
    assert cli("preview", root, "--out", tmp_path / "x.html").code == 0
    page = Page(tmp_path / "x.html")
    assert text in page.text and not page.all("script") + page.all("img") + page.all("b")
    assert "\x1b" not in cli("inspect", root).out


def test_an_episode_as_a_video(data, cli, tmp_path):
    assert cli("preview", data.minestudio, "--episode", 2, "--out", tmp_path / "x.mp4").code == 0
    with av.open(tmp_path / "x.mp4") as video:
        episodes, steps = pictures.read_back(
            np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        )
    assert (episodes == 2).all() and steps.tolist() == list(range(16))
    assert "episodes 0 to 2" in cli("preview", data.minestudio, "--episode", 3, "--out", tmp_path / "x.mp4").err
