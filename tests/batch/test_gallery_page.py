"""The results gallery in Chromium."""

import pytest

from pcnet_jax.batch.reports import gallery
from pcnet_jax.batch.reports.tables import PixelSize
from tests.helpers.browser import open_browser_page
from tests.helpers.common import make_noise_image, save_image

UNSAFE_CLASS_NAME = "<img src=x onerror=alert(1)>"


@pytest.mark.slow
def test_the_gallery_sorts_and_filters_ten_thousand_results(tmp_path):
    save_image(tmp_path / "a #1?.jpg", make_noise_image(0))

    def summarize_class(index):
        return gallery.ClassSummary(1 + index % 2, index % 7, index / 10_000, (400, 1600), (20, 20))

    cards = [
        gallery.GalleryCard(f"</script>{i}", "a #1?.jpg", "a #1?.jpg", None, False, [summarize_class(i)] * bool(i % 7))
        for i in range(10_000)
    ]
    html = gallery.render_page(
        cards, {1: UNSAFE_CLASS_NAME, 2: "dent"}, {1: "#010203"}, ["objects.csv"], PixelSize(0.5, "mm")
    )
    (tmp_path / "index.html").write_bytes(html)
    with open_browser_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        names = page.locator(".card .name")
        assert names.all_text_contents() == [f"</script>{i}" for i in range(120)]
        assert (
            page.locator(".card img").first.evaluate("async image => (await image.decode(), image.naturalWidth)") == 64
        )
        page.keyboard.press("End")
        names.nth(239).wait_for(state="attached")
        page.select_option("#class", label=UNSAFE_CLASS_NAME)
        page.fill("#min-count", "6")
        page.fill("#score", "0.9")
        page.select_option("#order", "score-descending")
        expected_indices = [i for i in range(9999, 8999, -1) if i % 2 == 0 and i % 7 == 6]
        assert names.all_text_contents() == [f"</script>{i}" for i in expected_indices]
        assert (
            page.text_content("#summary")
            == f"{len(expected_indices)} of 10000 images, {6 * len(expected_indices)} objects"
        )
        assert page.locator(".card .sizes").first.text_content() == "area 100–400 mm², length 10 mm"
        assert page.locator(".card i").first.evaluate("dot => dot.style.backgroundColor") == "rgb(1, 2, 3)"
        assert page.get_attribute("header a", "href") == "objects.csv"

        page.locator(".card").first.click()
        page.wait_for_url("**/*.jpg")
        page.go_back()
        names.first.wait_for()
        assert names.all_text_contents() == [f"</script>{i}" for i in expected_indices]
