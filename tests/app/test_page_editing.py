"""Each edit applies to the image, instance and class that the user saw. Runs in Chromium, with a stub for SAM."""

import functools

import pytest

from tests.helpers.browser import click, drag, open_browser_page, press_keys, to_screen_position, wait_until_idle
from tests.helpers.results import read_labelme_instances
from tests.helpers.stub_app import SHAPE, serve_stub_app


@pytest.fixture(scope="module")
def page():
    with open_browser_page() as page:
        page.set_default_timeout(30_000)
        yield page


@pytest.fixture
def app(page, tmp_path):
    """The stub app, with the page on the first of 30 images.

    `to_screen(x, y)` returns a pixel's screen position, and `read_saved(name)` a label file's instances. Dialogs are
    recorded in `dialog_messages`, and are dismissed unless `dialog_answer` is set.
    """

    def handle_dialog(dialog):
        app.dialog_messages.append(dialog.message)
        return dialog.dismiss() if app.dialog_answer is None else dialog.accept(app.dialog_answer)

    def read_saved(name):
        path = tmp_path / "labels" / f"{name}.json"
        return list(read_labelme_instances(path).values()) if path.exists() else None

    with serve_stub_app(tmp_path, 30, ["cell", "edge", "nucleus"]) as app:
        app.to_screen, app.read_saved = functools.partial(to_screen_position, page, SHAPE), read_saved
        app.dialog_messages, app.dialog_answer = [], None
        page.on("dialog", handle_dialog)
        page.goto(app.url)
        page.wait_for_selector("#image-state.new")
        wait_until_idle(page)
        yield app
        wait_until_idle(page)
        page.remove_listener("dialog", handle_dialog)
        page.goto("about:blank")


def make_box_pixels(x0, y0, x1, y1):
    """Returns the set of (x, y) in a box, including x1 and y1."""
    return {(x, y) for x in range(x0, x1 + 1) for y in range(y0, y1 + 1)}


def begin_drag(page, start, end, button="left"):
    page.mouse.move(*start)
    page.mouse.down(button=button)
    page.mouse.move(*end, steps=3)


def get_image_name(page):
    return page.text_content("#image-name").rpartition(" ")[2]


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["b", "c"])
@pytest.mark.parametrize(("key", "path"), [("Enter", "0"), ("ArrowRight", ".drafts/0")])
def test_a_gesture_applies_to_the_image_where_it_started(page, app, tool, key, path):
    press_keys(page, tool)
    end_y = 10 if tool == "b" else 20
    begin_drag(page, app.to_screen(10, 10), app.to_screen(20, end_y))
    press_keys(page, key)
    page.mouse.move(*app.to_screen(40, 40))
    page.mouse.up()
    wait_until_idle(page)
    assert (get_image_name(page), app.read_saved(path)) == ("1", [("cell", make_box_pixels(10, 10, 20, end_y))])
    assert list(app.workspace.store.entries) == ["0"]


@pytest.mark.slow
def test_a_gesture_keeps_its_tool_class_size_and_selection_and_escape_cancels_it(page, app):
    press_keys(page, "b")
    drag(page, app.to_screen(5, 5), app.to_screen(9, 5))
    begin_drag(page, app.to_screen(5, 9), app.to_screen(9, 9))
    for key in ["2", "e", "]", "]", "]", "ArrowDown"]:
        page.keyboard.press(key)
    page.mouse.up()
    wait_until_idle(page)
    expected = [("cell", make_box_pixels(5, 5, 9, 5) | make_box_pixels(5, 9, 9, 9))]
    assert app.read_saved(".drafts/0") == expected
    begin_drag(page, app.to_screen(5, 5), app.to_screen(9, 9))
    press_keys(page, "Escape")
    page.mouse.up()
    wait_until_idle(page)
    assert app.read_saved(".drafts/0") == expected


def test_undo_reverts_the_last_action_in_another_image_and_reports_it(page, app):
    press_keys(page, "ArrowRight")
    click(page, app.to_screen(10, 10))
    press_keys(page, "ArrowLeft", "x")
    assert (get_image_name(page), app.read_saved("0")) == ("1", [])
    press_keys(page, "Control+z")
    assert (get_image_name(page), app.read_saved("0")) == ("0", None)
    assert page.text_content("#message") == "Undid “Nothing here” in 0."
    assert app.read_saved(".drafts/1") == [("cell", make_box_pixels(9, 9, 11, 11))]


@pytest.mark.slow
def test_emptying_a_confirmed_image_and_confirming_an_empty_draft_need_confirmation(page, app):
    click(page, app.to_screen(10, 10))
    press_keys(page, "Enter", "ArrowLeft", "x")
    assert (get_image_name(page), len(app.read_saved("0")), len(app.dialog_messages)) == ("0", 1, 1)
    press_keys(page, "ArrowRight")
    click(page, app.to_screen(10, 10))
    press_keys(page, "Delete", "Enter")
    assert (get_image_name(page), app.read_saved("1"), len(app.dialog_messages)) == ("1", None, 2)
    app.dialog_answer = ""
    press_keys(page, "Enter")
    assert (get_image_name(page), app.read_saved("1")) == ("2", [])


def test_the_brush_paints_the_highlighted_class(page, app):
    press_keys(page, "b")
    drag(page, app.to_screen(5, 5), app.to_screen(19, 5))
    press_keys(page, "2")
    drag(page, app.to_screen(5, 9), app.to_screen(9, 9))
    page.locator("#instances li").first.click()
    wait_until_idle(page)
    assert page.text_content("#classes .selected .name") == "cell"
    drag(page, app.to_screen(5, 6), app.to_screen(19, 6))
    assert app.read_saved(".drafts/0") == [
        ("cell", make_box_pixels(5, 5, 19, 6)),
        ("edge", make_box_pixels(5, 9, 9, 9)),
    ]


@pytest.mark.slow
def test_undo_and_a_class_rename_keep_the_selection_and_the_class(page, app):
    press_keys(page, "3", "b")
    drag(page, app.to_screen(5, 5), app.to_screen(9, 5))
    drag(page, app.to_screen(5, 20), app.to_screen(9, 20))
    press_keys(page, "Control+z")
    drag(page, app.to_screen(5, 6), app.to_screen(9, 6))
    app.dialog_answer = "core"
    page.locator("#classes [title=Rename]").last.click()
    wait_until_idle(page)
    drag(page, app.to_screen(5, 7), app.to_screen(9, 7))
    assert app.read_saved(".drafts/0") == [("core", make_box_pixels(5, 5, 9, 7))]


@pytest.mark.slow
@pytest.mark.parametrize("button", ["left", "middle", "right"])
def test_a_drag_below_the_minimum_distance_is_a_click(page, app, button):
    x, y = app.to_screen(10, 10)
    begin_drag(page, (x, y), (x + 7, y), button)
    page.mouse.up(button=button)
    wait_until_idle(page)
    assert app.read_saved(".drafts/0") == ([("cell", make_box_pixels(9, 9, 11, 11))] if button == "left" else None)


@pytest.mark.slow
def test_a_click_anywhere_on_a_single_pixel_selects_it(page, app):
    press_keys(page, "b")
    click(page, app.to_screen(10, 10))
    press_keys(page, "Escape", "c")
    click(page, app.to_screen(9.7, 9.7))
    press_keys(page, "3", "r")
    assert app.read_saved(".drafts/0") == [("nucleus", {(10, 10)})]


@pytest.mark.slow
def test_a_box_without_an_area_in_the_image_saves_nothing(page, app):
    drag(page, app.to_screen(10, 10), app.to_screen(30, 10))
    drag(page, app.to_screen(-12, 10), app.to_screen(-3, 30))
    assert app.read_saved(".drafts/0") is None
    assert "too thin" in page.text_content("#message")


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["c", "b"])
def test_the_right_button_removes_from_the_selected_instance(page, app, tool):
    drag(page, app.to_screen(5, 5), app.to_screen(40, 40))
    press_keys(page, "3")
    drag(page, app.to_screen(20, 20), app.to_screen(30, 30))
    click(page, app.to_screen(8, 8))
    press_keys(page, tool)
    click(page, app.to_screen(25, 25), button="right")
    expected = [("cell", make_box_pixels(5, 5, 40, 40) - {(25, 25)}), ("nucleus", make_box_pixels(20, 20, 30, 30))]
    assert app.read_saved(".drafts/0") == expected


@pytest.mark.slow
@pytest.mark.parametrize("control", ["#instances select", "#threshold", "#undo"])
def test_a_focused_control_does_not_intercept_shortcuts(page, app, control):
    click(page, app.to_screen(10, 10))
    for key in ["e", "End", "Enter"]:
        page.focus(control)
        press_keys(page, key)
    assert page.get_attribute("[data-tool=erase]", "aria-pressed") == "true"
    assert (page.input_value("#threshold"), app.read_saved("0")) == ("50", [("cell", make_box_pixels(9, 9, 11, 11))])


@pytest.mark.slow
def test_a_control_focused_with_tab_receives_its_keys(page, app):
    page.focus("#add-class button")
    press_keys(page, "Tab", "ArrowRight")
    assert (page.input_value("#threshold"), get_image_name(page)) == ("55", "0")


@pytest.mark.slow
def test_a_held_arrow_key_opens_only_the_last_image_and_a_rejected_key_is_reported(page, app):
    app.get_delay = lambda: 1.5
    for _ in range(20):
        page.keyboard.down("ArrowRight")
    page.keyboard.up("ArrowRight")
    page.keyboard.press("x")
    app.get_delay = lambda: 0
    assert "not applied" in page.text_content("#message")
    wait_until_idle(page)
    assert [path.split("/")[-2] for path in app.paths if path.endswith("/open")] == ["0", "1", "20"]
    assert (get_image_name(page), app.workspace.store.entries) == ("20", {})


@pytest.mark.slow
def test_the_last_filtered_image_reports_the_unconfirmed_count(page, app):
    click(page, app.to_screen(10, 10))
    press_keys(page, "g")
    page.select_option("#filter-state", "draft")
    page.click(".card.draft")
    wait_until_idle(page)
    press_keys(page, "Enter")
    assert "29 other images are not confirmed" in page.text_content("#message")


@pytest.mark.slow
def test_the_export_dialog_counts_drafts_keeps_its_settings_and_cancels(page, app):
    for keys in (["Enter"], ["ArrowRight"], ["w"]):
        click(page, app.to_screen(10, 10))
        press_keys(page, *keys)
    page.locator("#export-warning", has_text="2 drafts are not confirmed").wait_for()
    page.check("[value=yolo]")
    page.fill("[name=pixel_size]", "0,5mm")
    page.click("#start-export")
    page.locator("#export-error", has_text="0,5mm").wait_for()
    assert page.input_value("[name=pixel_size]") == "0,5mm"

    page.fill("[name=pixel_size]", "0.5mm")
    page.click("#start-export")  # waits for a model that this app never loads
    page.click("#cancel-export")
    page.locator("#export-status", has_text="Cancelled").wait_for()
    page.reload()
    page.wait_for_selector("#image-state.draft")
    press_keys(page, "w")
    assert (page.input_value("[name=pixel_size]"), page.is_checked("[value=yolo]")) == ("0.5mm", True)
