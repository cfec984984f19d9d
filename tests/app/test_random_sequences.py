"""Random clicks, drags and keys on a slow server, checked against a reference model of the labels."""

import collections
import copy
import dataclasses
import functools
import random
from typing import NamedTuple

import pytest

from tests.helpers.browser import open_browser_page, to_screen_position, wait_until_idle
from tests.helpers.results import read_labelme_instances
from tests.helpers.stub_app import SHAPE, serve_stub_app

IMAGE_COUNT = 4
ACTION_COUNT = 150
MAX_DELAY_SECONDS = 0.12
# Records what is on screen when each key or button goes down, before the page reacts.
OBSERVER_SCRIPT = """
window.confirm = () => true;
window.prompt = () => window.answer;
window.observe = () => ({
  image: Number(document.getElementById("image-name").textContent.split(" ").at(-1)),
  is_loading: document.getElementById("canvas").classList.contains("loading"),
  class_index: [...document.querySelectorAll("#classes li")].findIndex((item) => item.matches(".selected")),
});
for (const type of ["keydown", "pointerdown"]) addEventListener(type, () => { window.observed = observe(); }, true);
"""


class InstanceModel(NamedTuple):
    class_index: int
    pixels: set  # of (x, y)


class Change(NamedTuple):
    """An undo entry: two states of an image, or two lists of class names if `image_index` is None."""

    image_index: int | None
    before: object
    after: object


@dataclasses.dataclass
class ImageModel:
    """An image's expected state. `instances` maps a unique key to an `InstanceModel`."""

    state: str = "new"
    instances: dict = dataclasses.field(default_factory=dict)
    selected: int | None = None


class SimulatedUser:
    """Acts on the page without waiting for the server, and keeps a model of what should be saved."""

    def __init__(self, page, rng, class_names):
        self.page, self.rng, self.class_names = page, rng, class_names
        self.to_screen = functools.partial(to_screen_position, page, SHAPE)
        self.images = [ImageModel() for _ in range(IMAGE_COUNT)]
        self.undo_stack, self.redo_stack = [], []
        self.covering_keys = collections.defaultdict(set)  # by (image, pixel), each instance that ever covered it
        self.counts = collections.Counter()

    def get_observed_state(self):
        return self.page.evaluate("observed")

    def apply_edit(self, observed, kind, change):
        """`change` edits an image's model in place. The page rejects edits while it loads another image."""
        image = self.images[observed["image"]]
        before = copy.deepcopy(image)
        if observed["is_loading"] or change(image) is False:
            self.counts["rejected" if observed["is_loading"] else "ineffective"] += 1
            return False
        image.instances = {key: instance for key, instance in image.instances.items() if instance.pixels}
        image.selected = image.selected if image.selected in image.instances else None
        image.state = "draft" if image.state == "new" else image.state
        for key, (_, pixels) in image.instances.items():
            for pixel in pixels:
                self.covering_keys[observed["image"], pixel].add(key)
        self.record_change(Change(observed["image"], before, copy.deepcopy(image)), kind)
        return True

    def record_change(self, change, kind):
        self.undo_stack.append(change)
        self.redo_stack.clear()
        self.counts[kind] += 1

    def add_instance(self, image, class_index, pixels):
        self.counts["instances"] += 1
        image.selected = self.counts["instances"]
        image.instances[image.selected] = InstanceModel(class_index, pixels)

    def clear_selection(self):
        for image in self.images:
            image.selected = None

    def drag(self):
        """Draws a stroke, an eraser stroke or a box. A key may come before the button is released."""
        tool, key = self.rng.choice("bbbec"), self.rng.choice([None] * 5 + ["Escape", "Enter", "ArrowRight", "2"])
        x0, y0 = self.rng.randrange(1, 20), self.rng.randrange(1, 12)
        x1, y1 = x0 + self.rng.randrange(3, 20), y0 + (self.rng.randrange(3, 12) if tool == "c" else 0)
        pixels = {(x, y) for x in range(x0, x1 + 1) for y in range(y0, y1 + 1)}
        self.page.keyboard.press(tool)
        self.page.mouse.move(*self.to_screen(x0, y0))
        self.page.mouse.down()
        observed = self.get_observed_state()
        self.page.mouse.move(*self.to_screen(x1, y1), steps=2)

        def draw(image):
            if tool == "e":
                erased_keys = [
                    instance_key
                    for instance_key, (_, instance_pixels) in image.instances.items()
                    if image.selected in (None, instance_key) and instance_pixels & pixels
                ]
                for erased_key in erased_keys:
                    image.instances[erased_key].pixels.difference_update(pixels)
                return bool(erased_keys)
            if (
                tool == "b"
                and image.selected
                and image.instances[image.selected].class_index == observed["class_index"]
            ):
                return image.instances[image.selected].pixels.update(pixels)
            return self.add_instance(image, observed["class_index"], pixels)

        if key == "Escape" and not observed["is_loading"]:
            self.page.keyboard.press(key)
        else:
            self.apply_edit(observed, f"drag {tool}", draw)
            if key:
                self.press_key(key)
        self.page.mouse.up()

    def click(self):
        """Clicks a pixel that at most one instance has ever covered, so that a delay cannot change its meaning."""
        index, button = self.page.evaluate("observe()")["image"], self.rng.choice(["left", "left", "right"])
        instances, selected = self.images[index].instances, self.images[index].selected
        pixels = [(x, y) for x in range(1, 40) for y in range(1, 24)]
        keys_by_pixel = {pixel: self.covering_keys[index, pixel] & instances.keys() for pixel in pixels}
        pixels = [
            pixel
            for pixel, keys in keys_by_pixel.items()
            if len(keys) < 2 and all(pixel in instances[key].pixels for key in keys)
        ]
        if button == "right":
            pixels = sorted(instances[selected].pixels) if selected else []
        elif self.rng.random() < 0.5:
            pixels = [pixel for pixel in pixels if keys_by_pixel[pixel]]
        if not pixels or self.page.evaluate("observe()")["is_loading"]:
            return
        x, y = self.rng.choice(pixels)
        self.page.keyboard.press("c")
        self.page.mouse.click(*self.to_screen(x, y), button=button)
        observed = self.get_observed_state()

        def apply_click(image):
            if button == "right":
                return image.instances[image.selected].pixels.remove((x, y))
            if keys_by_pixel[x, y]:
                (image.selected,) = keys_by_pixel[x, y]
                return False
            square = {(x + dx, y + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)}
            return self.add_instance(image, observed["class_index"], square)

        self.apply_edit(observed, f"{button} click", apply_click)

    def step_history(self, is_undo):
        source, target = (self.undo_stack, self.redo_stack) if is_undo else (self.redo_stack, self.undo_stack)
        if not source:
            return
        change = source.pop()
        target.append(change)
        state = change.before if is_undo else change.after
        if change.image_index is None:
            self.class_names = state
        else:
            self.images[change.image_index] = copy.deepcopy(state)
        self.counts["undo or redo"] += 1

    def press_key(self, key=None):
        keys = ["Enter", "Enter", "x", "ArrowLeft", "ArrowRight", "Delete", "Escape", "r", "1", "2", "3"]
        key = key or self.rng.choice([*keys, "Control+z", "Control+z", "Control+z", "Control+Shift+z"])
        self.page.keyboard.press(key)
        observed = self.get_observed_state()

        def confirm(image):
            if key == "Enter" and image.state == "new":
                return False
            image.state, image.selected, image.instances = "confirmed", None, {} if key == "x" else image.instances

        def edit_selected(image):
            if not image.selected:
                return False
            pixels = image.instances[image.selected].pixels
            image.instances[image.selected] = InstanceModel(observed["class_index"], pixels if key == "r" else set())

        if key in ("Enter", "x"):
            if self.apply_edit(observed, "confirm", confirm):
                if observed["navigates"]:  # unless every other image is confirmed
                    self.clear_selection()
            elif not observed["is_loading"]:
                wait_until_idle(self.page)  # the page would reject a confirmation queued after this failed one
        elif key in ("Delete", "r"):
            self.apply_edit(observed, "delete or reclass", edit_selected)
        elif key.startswith("Arrow"):
            self.clear_selection()
        elif key == "Escape" and not observed["is_loading"]:
            self.images[observed["image"]].selected = None
        elif key == "Control+z":
            self.step_history(is_undo=True)
        elif key == "Control+Shift+z":
            self.step_history(is_undo=False)

    def rename_class(self):
        wait_until_idle(self.page)
        index, before = self.rng.randrange(len(self.class_names)), self.class_names
        self.class_names = [*before[:index], f"name {self.counts['rename']}", *before[index + 1 :]]
        self.page.evaluate("name => { window.answer = name; }", self.class_names[index])
        self.page.locator("#classes [title=Rename]").nth(index).click()
        self.record_change(Change(None, before, self.class_names), "rename")

    def pause(self):
        self.page.wait_for_timeout(self.rng.uniform(0, 4000 * MAX_DELAY_SECONDS))

    def describe_expected_files(self):
        return {
            f"{'.drafts/' * (image.state == 'draft')}{index}.json": sorted(
                (self.class_names[class_index], sorted(pixels)) for class_index, pixels in image.instances.values()
            )
            for index, image in enumerate(self.images)
            if image.state != "new"
        }


def describe_saved_files(directory):
    return {
        path.relative_to(directory).as_posix(): sorted(
            (name, sorted(pixels)) for name, pixels in read_labelme_instances(path).values()
        )
        for path in directory.rglob("*.json")
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_saved_files_match_the_reference_model(tmp_path, seed):
    class_names, rng = ["a", "b", "c"], random.Random(seed)
    with serve_stub_app(tmp_path, IMAGE_COUNT, class_names) as app, open_browser_page() as page:
        page.add_init_script(OBSERVER_SCRIPT)
        page.goto(app.url)
        page.wait_for_selector("#image-state.new")
        page.evaluate("addEventListener('keydown', () => { observed.navigates = observe().is_loading; })")
        app.get_delay = functools.partial(random.Random(seed).uniform, 0, MAX_DELAY_SECONDS)
        user = SimulatedUser(page, rng, class_names)
        actions = [user.drag, user.click, user.press_key, user.pause, user.rename_class]
        for number, action in enumerate(rng.choices(actions, [10, 6, 12, 5, 1], k=ACTION_COUNT), start=1):
            action()
            if number % 15 == 0:
                wait_until_idle(page)
                assert describe_saved_files(tmp_path / "labels") == user.describe_expected_files(), number
    assert user.counts.keys() >= {"drag b", "drag c", "left click", "confirm", "undo or redo", "rejected"}
