import concurrent.futures
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest

import grain_robot as gr
from grain_robot import threads
from grain_robot.storage.hub import client, copies
from tests.hub import refusal
from tests.servers import Reply
from tests.support import assert_same, assert_same_source, edit_json, everything, having, older_state, take, wait_until
from tests.writers.hdf5 import write_aloha
from tests.writers.lerobot import VIDEO, write_lerobot

URL = "hf://datasets/lab/cups"


def test_only_what_is_used_is_fetched(hub, tmp_path):
    root = write_lerobot(tmp_path / "cups", [4, 5, 6, 7], "v2.1")
    hub.push("lab/cups", root, "v2.1")
    numbers = {"fields": ["action"], "episodes": [3, 2]}
    assert_same(everything(gr.configs.lerobot(URL, **numbers)), everything(gr.configs.lerobot(root, **numbers)))
    meta = ["meta/episodes.jsonl", "meta/info.json", "meta/tasks.jsonl"]
    assert hub.downloads() == [f"data/chunk-001/episode_00000{e}.parquet" for e in (2, 3)] + meta
    assert_same(*(everything(gr.configs.lerobot(path, episodes=[3])) for path in (URL, root)))
    assert hub.downloads() == [f"videos/chunk-001/{VIDEO}/episode_000003.mp4"]


@pytest.mark.parametrize("name", ["lerobot", "store", "droid", "pusht", "aloha", "robomimic", "umi", "minestudio"])
def test_every_format_in_a_folder_of_a_repository(hub, data, name):
    local = getattr(data, name)
    hub.push("lab/cups", local, below=f"sets/{local.name}{'/' * local.is_dir()}")
    source = gr.open_source(f"{URL}/sets/{local.name}/")
    assert_same_source(pickle.loads(pickle.dumps(source)), gr.open_source(local))


def test_a_run_and_its_workers_stay_with_one_commit(hub, data, tmp_path):
    commit = hub.push("lab/cups", data.lerobot, "v3.0")
    hub.push("lab/cups", write_lerobot(tmp_path / "newer", [3, 3]), "main")
    loader = gr.make_loader(having(gr.configs.lerobot(URL), num_workers=1))
    hub.push("lab/cups", tmp_path / "newer", "v3.0")
    with iter(loader) as it:
        assert_same(next(it), take(gr.configs.lerobot(data.lerobot), 1))
    assert [len(gr.open_source(URL + revision)) for revision in ("", "@main", f"@{commit}")] == [6, 6, 63]


@pytest.mark.parametrize("how", ["HF_HUB_OFFLINE", "no answer"])
def test_what_was_fetched_works_offline(hub, data, monkeypatch, tmp_path, how):
    hub.push("lab/cups", data.lerobot, "v3.0")
    config = gr.configs.lerobot(URL, episodes=[0, 1])
    expected = take(config, 2)
    monkeypatch.setenv("GRAIN_ROBOT_RETRY_SECONDS", "0.05")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1") if how == "HF_HUB_OFFLINE" else hub.refuse_connections()
    hub.requests.clear()
    assert_same(take(config, 2), expected)
    if how == "HF_HUB_OFFLINE":
        with pytest.raises(gr.DatasetError, match=r"file-002.parquet.*HF_HUB_OFFLINE"):
            gr.open_source(URL).episode(4)
        assert not hub.requests
    with pytest.raises(gr.DatasetError, match=r"lab/other.*(HF_HUB_OFFLINE|cannot be reached)"):
        gr.open_source("hf://datasets/lab/other")


@pytest.mark.parametrize("place", ["cache_dir=hub", "cache_dir=lerobot/hub", "local_dir=lerobot/lab/cups", "recorded"])
def test_what_other_tools_fetched_is_found(hub, data, tmp_path, monkeypatch, place):
    commit = hub.push("lab/cups", data.lerobot, "v3.0")
    if place == "recorded":
        shutil.copytree(data.lerobot, tmp_path / "hf/lerobot/lab/cups")
    else:
        where = {place.partition("=")[0]: tmp_path / "hf" / place.partition("=")[2], "endpoint": hub.endpoint}
        for name in hub.commits[commit]:
            huggingface_hub.hf_hub_download("lab/cups", name, repo_type="dataset", revision="v3.0", **where)
    hub.requests.clear()
    assert_same_source(gr.open_source("lab/cups"), gr.open_source(data.lerobot))
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert_same_source(gr.open_source(URL), gr.open_source(data.lerobot))
    assert not hub.requests
    assert_same_source(gr.open_source(URL), gr.open_source(data.lerobot))
    assert not hub.downloads()


def test_a_recording_that_differs_from_the_hub_is_not_taken_for_it(hub, data, tmp_path):
    hub.push("lab/cups", data.lerobot)
    info = shutil.copytree(data.lerobot, tmp_path / "hf/lerobot/lab/cups") / "meta/info.json"
    info.write_text(info.read_text().replace('"fps": 10', '"fps": 20'))
    assert (gr.open_source(URL).fps, gr.open_source("lab/cups").fps) == (10, 20)


def test_a_bare_name_asks_nobody_and_is_told_the_url(hub, data, cli):
    hub.push("lab/cups", data.lerobot)
    assert f"open {URL}" in cli("inspect", "lab/cups").err and not hub.requests


def test_a_misdeclared_camera_is_never_read_wrongly(hub, data, copy):
    root = copy(data.lerobot)
    edit_json(root / "meta/info.json", lambda info: info["features"][VIDEO].update(shape=[480, 640, 3]))
    hub.push("lab/cups", root)
    with pytest.raises(gr.DatasetError, match="Open the dataset again"):
        gr.open_source(URL).episode(0)
    assert_same_source(gr.open_source(URL), gr.open_source(root))


def test_a_killed_download_goes_on_with_the_files_that_are_left(hub, data):
    hub.push("lab/cups", data.aloha)
    stalled, released = threading.Event(), threading.Event()

    def stall(request, reply):
        if request.method == "GET" and request.path.endswith("episode_1.hdf5"):
            stalled.set()
            released.wait(60)

    hub.tamper, snapshots = stall, os.environ["HF_HOME"] + "/hub/datasets--lab--cups/snapshots"
    with subprocess.Popen([sys.executable, "-c", f"import grain_robot as gr; gr.open_source({URL!r})"]) as process:
        wait_until(lambda: stalled.is_set() and sum(len(files) for _, _, files in os.walk(snapshots)) == 2)
        process.kill()
    released.set()
    hub.requests.clear()
    assert_same_source(gr.open_source(URL), gr.open_source(data.aloha))
    assert hub.downloads() == ["episode_1.hdf5"]


LIMIT = Reply(429, b"", (("RateLimit", '"resolvers";r=0;t=250'),))


@pytest.mark.parametrize(
    ("url", "part", "reply", "message"),
    [
        ("hf://datasets/lab/nothing", "", None, r"lab/nothing is not found.*hf auth login"),
        (f"{URL}@v9", "", None, "no such revision"),
        (URL, "resolve", refusal(403, "GatedRepo"), r"is gated.*Accept its terms"),
        (URL, "api", LIMIT, r"rate limit.*Wait"),
        (URL, "resolve", LIMIT, r"rate limit.*Wait"),
        (f"{URL}/videos", "", None, r"not a dataset.*Did you mean hf://datasets/lab/cups@"),
        ("hf://lab/cups", "", None, "hf://datasets/owner/name"),
        (f"{URL}@../../x", "", None, "hf://datasets/owner/name"),
        ("https://huggingface.co/datasets/lab/cups/tree/main", "", None, f"is {URL}"),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(hub, data, monkeypatch, url, part, reply, message):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Older versions of the library sleep after a 429.
    hub.push("lab/cups", data.lerobot)
    hub.tamper = lambda request, _: reply if part in request.path else None
    with pytest.raises(gr.Error, match=message):
        gr.open_source(url)


def test_a_silent_hub_is_given_up_for_the_copy_here(hub, data, monkeypatch, caplog):
    commit = hub.push("lab/cups", data.aloha)
    gr.open_source(URL)
    monkeypatch.setattr(client, "_SECONDS", 0.1)
    monkeypatch.setenv("GRAIN_ROBOT_RETRY_SECONDS", "0")
    released, was_waited_for = threading.Event(), []
    hub.tamper = lambda request, reply: was_waited_for.append(not released.wait(10))
    try:
        assert len(gr.open_source(URL)) == 29 and not was_waited_for
        assert f"read from the commit {commit}" in caplog.text
    finally:
        released.set()


def test_a_bare_name_does_not_open_a_part_of_a_download(hub, data, tmp_path):
    commit = hub.push("lab/cups", data.aloha)
    gr.open_source(URL)
    (tmp_path / f"hf/hub/datasets--lab--cups/snapshots/{commit}/episode_2.hdf5").unlink()
    with pytest.raises(gr.DatasetError, match=f"lacks episode_2.hdf5. Open {URL}"):
        gr.open_source("lab/cups")


def test_hdf5_files_beside_a_folder_of_videos(hub, data, copy):
    root = copy(data.aloha)
    (root / "video").mkdir()
    (root / "video/episode_0.mp4").write_bytes(b"a preview")
    hub.push("lab/cups", root)
    assert len(gr.open_source(URL)) == 29 and "video/episode_0.mp4" not in hub.downloads()


def test_lerobots_own_copy_converts_offline(hub, data, tmp_path, monkeypatch):
    shutil.copytree(data.lerobot, tmp_path / "hf/lerobot/lab/cups")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gr.convert(URL, tmp_path / "store", num_workers=1, fields=["action"])
    assert len(gr.open_source(tmp_path / "store")) == 63


def test_a_failed_update_leaves_the_earlier_copy_for_offline_use(hub, data, tmp_path, monkeypatch):
    hub.push("lab/cups", data.aloha, "main")
    gr.open_source(URL)
    hub.push("lab/cups", write_aloha(tmp_path / "new", [4, 4]), "main")
    hub.tamper = lambda request, reply: refusal(403, "Forbidden") if "/resolve/" in request.path else None
    with pytest.raises(gr.DatasetError):
        gr.open_source(URL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups")) == 29


@pytest.mark.parametrize("tag", ["v2.0", "v3.0"])
def test_only_lerobot_is_read_at_lerobots_tag(hub, data, tmp_path, monkeypatch, tag):
    hub.push("lab/cups", write_aloha(tmp_path / "early", [4]), tag)
    hub.push("lab/cups", data.aloha, "main")
    assert [len(gr.open_source(path)) for path in (f"{URL}@{tag}", URL)] == [4, 29]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups")) == 29


def test_lerobot_in_a_folder_is_read_at_the_tag_that_has_it(hub, data, tmp_path):
    hub.push("lab/cups", data.lerobot, "v3.0", below="sets/old/")
    hub.push("lab/cups", write_lerobot(tmp_path / "new", [3, 3]), "main", below="sets/new/")
    assert [len(gr.open_source(f"{URL}/sets/{name}")) for name in ("old", "new")] == [63, 6]


@pytest.mark.parametrize("name", ["aloha", "droid"])
def test_a_run_that_was_saved_at_a_tag_is_told_of_it(hub, data, name):
    for revision in ("v2.0", "main"):
        hub.push("lab/cups", getattr(data, name), revision)
    field = next(iter(gr.open_source(getattr(data, name)).fields))
    at_tag, at_main = (having(gr.configs.chunks(path, {field: 0}), batch_size=2) for path in (f"{URL}@v2.0", URL))
    state = older_state(at_tag)
    with iter(gr.make_loader(at_tag)) as it:
        it.set_state(state)
    with iter(gr.make_loader(at_main)) as it, pytest.raises(gr.StateError, match=f"(?s){URL}@v2.0.*hub_main"):
        it.set_state(state)


@pytest.mark.parametrize(("name", "path"), [("aloha", "sets/ours"), ("lerobot", "sets/ours"), ("umi", "sets/u.zip")])
def test_a_part_of_a_repository_lists_only_itself(hub, data, monkeypatch, name, path):
    local = getattr(data, name)
    commit = hub.push("lab/cups", local, "main", "v3.0", below=path + "/" * local.is_dir())
    hub.commits[commit] |= {"sets/others/notes": b"", "more/notes": b""}
    expected = len(gr.open_source(local))
    assert len(gr.open_source(f"{URL}/{path}")) == expected
    assert hub.listed and not any(listed.endswith("notes") for listed in hub.listed)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(gr.open_source(f"{URL}/{path}")) == expected


def download(hub, tmp_path, place, names):
    """Fetches files one by one, which leaves no listing."""
    where = {place.partition("=")[0]: tmp_path / "hf" / place.partition("=")[2], "endpoint": hub.endpoint}
    for name in names:
        huggingface_hub.hf_hub_download("lab/cups", name, repo_type="dataset", **where)


PLACES = ["cache_dir=hub", "cache_dir=lerobot/hub", "local_dir=lerobot/lab/cups"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "left_out"),
    [("aloha", "episode_2"), ("pusht", "data/action/"), ("minestudio", "image/"), ("lerobot", ".mp4")],
)
def test_an_unfinished_download_is_not_a_smaller_dataset(hub, data, tmp_path, monkeypatch, place, name, left_out):
    commit = hub.push("lab/cups", getattr(data, name))
    download(hub, tmp_path, place, [file for file in hub.commits[commit] if left_out not in file])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for path in (URL, "lab/cups"):
        with pytest.raises(gr.DatasetError, match=f"Open {URL} (once )?with the network"):
            gr.open_source(path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert_same_source(gr.open_source(URL), gr.open_source(getattr(data, name)))
    if name != "lerobot":  # Its files are fetched only if no copy here has them, so they may be in two places.
        assert_same_source(gr.open_source("lab/cups"), gr.open_source(getattr(data, name)))


def test_a_download_that_lacks_a_recording_is_refused(hub, data, tmp_path, monkeypatch):
    folder = tmp_path / "recordings"
    folder.mkdir()
    for name in ("monday.mcap", "tuesday.mcap"):
        shutil.copy(min((data.root / "bags").rglob("*.mcap")), folder / name)
    hub.push("lab/cups", folder)
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups"))
    next((tmp_path / "hf").rglob("tuesday.mcap")).unlink()
    with pytest.raises(gr.DatasetError, match="lacks tuesday.mcap"):
        gr.open_source("lab/cups")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(gr.DatasetError, match=r"HF_HUB_OFFLINE.*copy in \S+/snapshots/\w+ lacks tuesday.mcap"):
        gr.open_source(URL)


def test_a_lerobot_download_with_a_part_of_its_list_of_episodes(hub, data, copy, tmp_path):
    root = copy(data.lerobot)
    edit_json(root / "meta/info.json", lambda info: info.update(total_episodes=8))
    download(hub, tmp_path, PLACES[0], hub.commits[hub.push("lab/cups", root)])
    with pytest.raises(gr.DatasetError, match="lacks 3 of the 8 episodes"):
        gr.open_source("lab/cups")


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this version keeps no listing")
@pytest.mark.parametrize("place", PLACES)
def test_the_librarys_own_listing_tells_a_finished_download(hub, data, tmp_path, monkeypatch, place):
    hub.push("lab/cups", data.aloha)
    where = {place.partition("=")[0]: tmp_path / "hf" / place.partition("=")[2], "endpoint": hub.endpoint}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The library, which was imported earlier, stays online.
    huggingface_hub.snapshot_download("lab/cups", repo_type="dataset", allow_patterns="episode_0*", **where)
    for path in (URL, "lab/cups"):
        with pytest.raises(gr.DatasetError, match="lacks episode_1.hdf5|HF_HUB_OFFLINE"):
            gr.open_source(path)
    huggingface_hub.snapshot_download("lab/cups", repo_type="dataset", **where)
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups")) == 29


def test_the_hubs_cache_alone_can_be_taken_to_an_offline_machine(hub, data, tmp_path, monkeypatch):
    hub.push("lab/cups", data.aloha)
    gr.open_source(URL)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups")) == 29


@pytest.mark.parametrize("part", ["/revision/main", "/tree/", "/resolve/"])
@pytest.mark.parametrize("fault", [502, 429, "cut"])
def test_a_failure_that_passes_gives_the_newest_commit(hub, data, tmp_path, part, fault):
    hub.push("lab/cups", write_aloha(tmp_path / "early", [4]))
    gr.open_source(URL)
    hub.push("lab/cups", data.aloha)
    seen = itertools.count()

    def fail_once(request, reply):
        is_meant = part in request.path and (fault != "cut" or request.method == "GET")
        if is_meant and next(seen) == 0:
            return reply._replace(hang_up_after=1) if fault == "cut" else Reply(fault)
        return None

    hub.tamper = fail_once
    assert len(gr.open_source(URL)) == 29 and next(seen) > 1


def test_a_hub_that_keeps_failing_does_not_give_the_commit_of_the_last_fetch(hub, data, monkeypatch):
    hub.push("lab/cups", data.aloha)
    gr.open_source(URL)
    monkeypatch.setenv("GRAIN_ROBOT_RETRY_SECONDS", "0.1")
    hub.tamper = lambda request, reply: Reply(503)
    with pytest.raises(gr.DatasetError, match="503.*HF_HUB_OFFLINE=1.*GRAIN_ROBOT_RETRY_SECONDS"):
        gr.open_source(URL)


def test_a_listing_that_gets_no_answer_is_asked_for_again(hub, data, monkeypatch):
    hub.push("lab/cups", data.aloha)
    monkeypatch.setattr(client, "_SECONDS", 0.5)
    seen = itertools.count()
    released = threading.Event()
    waits_ended = []

    def stall_once(request, reply):
        if "/tree/" in request.path and next(seen) == 0:
            waits_ended.append(released.wait(20))

    hub.tamper = stall_once
    try:
        assert len(gr.open_source(URL)) == 29 and not waits_ended
    finally:
        released.set()


def test_closing_ends_the_wait_for_a_rate_limit(hub, data):
    hub.tamper = lambda request, reply: Reply(429, headers=(("Retry-After", "60"),))
    with threads.Pool(1) as pool:
        job = pool.submit(client.resolve, "lab/cups", ["main"])
        wait_until(lambda: hub.requests)
    with pytest.raises(concurrent.futures.CancelledError):
        job.result()
    assert len(hub.requests) == 1


def test_we_read_the_environment_as_the_library_does_but_also_after_its_import(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("HF_HOME", "$SCRATCH/models")
    program = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    at_import = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    assert str(copies.download_cache()) == at_import != huggingface_hub.constants.HF_HUB_CACHE


def test_a_bare_name_finds_files_that_are_all_in_subfolders(hub, data, tmp_path):
    shutil.copytree(data.aloha, tmp_path / "pushed/part/task")
    hub.push("lab/cups", tmp_path / "pushed")
    assert len(gr.open_source(URL)) == len(gr.open_source("lab/cups")) == 29
    next((tmp_path / "hf").rglob("episode_1.hdf5")).unlink()
    with pytest.raises(gr.DatasetError, match="lacks part/task/episode_1.hdf5"):
        gr.open_source("lab/cups")
