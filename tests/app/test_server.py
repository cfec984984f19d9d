"""The server's access control, and the durability of the edits that it acknowledges."""

import contextlib
import json
import random
import threading

import httpx
import pytest
from starlette.testclient import TestClient

from pcnet_jax.app import access_control
from tests.helpers.browser import (
    run_label_server,
)
from tests.helpers.common import (
    make_shapes_scene,
    save_image,
)


def test_requests_with_a_wrong_token_host_origin_size_or_path_are_rejected(tmp_path):
    save_image(tmp_path / "images" / "a.png", make_shapes_scene(0)[0])
    (tmp_path / "secret.txt").write_text("secret")
    with (
        run_label_server(tmp_path / "images", "--model=absent") as (_, link),
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        origin, poll = link.rsplit("/", 2)[0], {"since": 0, "threshold": 50}
        assert "<canvas" in client.get(link).text
        assert client.post(f"{link}api/poll", json=poll, headers={"origin": origin}).status_code == 200
        responses = [
            client.get(f"{origin}/"),
            client.get(f"{origin}/api/project"),
            client.get(f"{link[:-2]}/main.js"),
            client.get(link, headers={"host": "example.org"}),
            client.post(f"{link}api/poll", json=poll, headers={"origin": "http://127.0.0.1:1"}),
            client.post(f"{link}api/poll", content=b" " * 1_000_001),
            client.post(f"{link}api/poll", content=iter([b"{}"])),
            client.get(f"{link}%2e%2e/server.py"),
            client.get(f"{link}api/images/-1/pixels"),
        ]
        assert [response.status_code for response in responses] == [403] * 5 + [413] * 2 + [404, 400]


def test_the_one_time_token_redirects_once():
    client = TestClient(
        access_control.add_access_control(None, "token", "one-time-token"), "http://127.0.0.1", follow_redirects=False
    )
    assert [client.get("/one-time-token").headers.get("location") for _ in range(2)] == ["/token/", None]


def build_next_edit(snapshot, painted_count):
    """Returns an edit that paints one more pixel, or that confirms a draft of more than three pixels."""
    if painted_count > 3 and snapshot["state"] == "draft":
        return {"action": "confirm", "version": snapshot["version"]}
    y, x = divmod(painted_count, 80)
    edit = {"action": "brush", "version": snapshot["version"], "name": "dot", "points": [[x, y]], "radius": 0.5}
    if snapshot["instances"]:
        edit["selected"] = snapshot["instances"][0]["id"]
    return edit


@pytest.mark.slow
def test_a_kill_loses_no_acknowledged_edit(tmp_path):
    save_image(tmp_path / "images" / "a.png", make_shapes_scene(0)[0])
    acknowledged_count, rng = 0, random.Random(0)
    for _ in range(21):
        with (
            run_label_server(tmp_path / "images", "--model=absent") as (process, link),
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            client.post(f"{link}api/classes", json={"action": "add", "name": "dot"})
            snapshot = client.post(f"{link}api/images/0/open", json={"threshold": 50}).json()
            saved_count = sum(instance["area"] for instance in snapshot["instances"])
            assert acknowledged_count <= saved_count <= acknowledged_count + 1
            acknowledged_count = saved_count
            threading.Timer(rng.uniform(0.05, 0.4), process.kill).start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    edit = build_next_edit(snapshot, acknowledged_count)
                    snapshot = client.post(f"{link}api/images/0/edit", json={"edit": edit}).json()
                    acknowledged_count = snapshot["instances"][0]["area"]
    assert len(json.loads((tmp_path / "images-labels" / "a.json").read_text())["shapes"]) == 1
