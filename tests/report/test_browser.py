import base64
import json
import os
import re
import shutil
import subprocess
import zlib
from html import unescape

import numpy as np
import pytest

from node_cli.report import browser
from node_cli.report.curves import Curves
from node_cli.report.series_plots import fit_panels

DECAY = {"states": {"y": 1}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}
BY_ID, HOSTILE = {"trajectory": "id"}, "</script><img src=x onerror=alert(1)>&amp;'"


def unpacked(html):
    """The index, with each column's arrays in it."""
    index, numbers = (unescape(re.search(f'data-{key}="([^"]*)"', html)[1]) for key in ("index", "numbers"))
    planes = np.frombuffer(zlib.decompress(base64.b64decode(numbers)), np.uint8).reshape(4, -1)
    index, rest = json.loads(index), planes.T.copy().view("<f4").ravel()
    for column in (*index["columns"], *index["events"]):
        for key, length in column["lengths"].items():
            column[key], rest = rest[:length], rest[length:]
    assert not len(rest)
    return index


def subjects(ids):
    """The later a subject, the further it is from the model."""
    rows = (f"{name},{t},{np.exp(-t) + i / 100}\n" for i, name in enumerate(ids) for t in range(3))
    return "id,t,y\n" + "".join(rows)


def test_panels_go_only_where_there_are_data(view_of):
    rows = (f"{i},{t},{'1,' if i == 57 else ',1'}\n" for i in range(60) for t in range(2))
    model = {**DECAY, "observe": {"rare": "y", "usual": "y"}}
    curves = Curves(
        view_of("engine=torch", table="id,t,rare,usual\n" + "".join(rows), model=model, dataset=BY_ID)
    )
    panels = fit_panels(curves)
    assert panels[0] == ("rare", 57) and len(panels) == 12
    assert all(name == "usual" and index != 57 for name, index in panels[1:])
    rare, usual = unpacked(browser.browser(curves))["columns"]
    assert (
        np.flatnonzero(rare["lineCounts"]).tolist() == np.flatnonzero(usual["counts"] == 0).tolist() == [57]
    )


@pytest.mark.parametrize("count", [13, 60])
def test_the_page_has_every_trajectory(view_of, count):
    ids = [f"s{i}" for i in range(count)]
    index = unpacked(
        browser.browser(Curves(view_of("engine=torch", table=subjects(ids), model=DECAY, dataset=BY_ID)))
    )
    (column,) = index["columns"]
    assert index["ids"] == ids and index["order"] == list(range(count))[::-1]
    assert column["data"].reshape(count, 3) == pytest.approx(np.exp(-np.arange(3)) + np.c_[:count] / 100)
    assert column["lineCounts"].min() >= 3
    assert column["line"] == pytest.approx(np.exp(-column["lineT"]), abs=1e-5)


def test_a_long_record_is_thinned_but_keeps_its_extremes_and_its_digits(view_of, monkeypatch):
    monkeypatch.setattr(browser, "_MOST_POINTS", 13 * 20)
    rows = (f"{i},{1e9 + t},{1e8 + (t == 77) / 4}\n" for i in range(13) for t in range(100))
    model = {**DECAY, "states": {"y": 1e8}, "equations": {"y": "k - 1"}}
    view = view_of("engine=torch", table="id,t,y\n" + "".join(rows), model=model, dataset=BY_ID)
    index = unpacked(browser.browser(Curves(view)))
    (column,) = index["columns"]
    assert column["counts"].max() <= 22 and (column["base"], index["origins"][0]) == (1e8, 1e9)
    assert column["t"][column["data"] == 0.25].tolist() == [77] * 13


# Turns every page, asks for the worst fit, then finds an id. The ids that it saw end up in the title.
READER = """<script>setTimeout(async () => {
  while (!document.querySelector(".panels b")) await new Promise((done) => setTimeout(done, 50));
  const ids = () => [...document.querySelectorAll(".panels b")].map((each) => each.textContent);
  const next = document.querySelectorAll(".pager button")[1], form = document.querySelector("form");
  const choose = (name, value) => {
    form.elements[name].value = value;
    form.elements[name].dispatchEvent(new Event("input", { bubbles: true }));
    return ids();
  };
  const all = ids();
  while (!next.disabled) next.click(), all.push(...ids());
  document.title = JSON.stringify([all, choose("order", "worst")[0], choose("find", "S2")]);
})</script>"""


def in_chromium(file, profile):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = ["--headless", "--no-first-run", f"--user-data-dir={profile}", "--dump-dom"]
    flags += [*(f"--disable-{each}" for each in quiet), "--virtual-time-budget=20000"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, file.as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout


@pytest.mark.exhaustive
def test_a_browser_draws_the_panels_and_ids_stay_text(view_of, tmp_path):
    table = subjects([HOSTILE, *range(13)])
    view = view_of("engine=torch", table=table, model=DECAY, dataset=BY_ID, report=True)
    page = in_chromium(view.folder / "report.html", tmp_path / "profile")
    panels = page.partition('<div class="panels">')[2].partition("</section>")[0]
    assert "1–14 of 14 panels" in page and panels.count("<circle") == 14 * 3
    assert "<img" not in panels and HOSTILE in unescape(panels) and "NaN" not in panels


@pytest.mark.exhaustive
def test_the_controls_reach_every_trajectory(view_of, tmp_path):
    ids = [f"s{i}" for i in range(30)]
    view = view_of("engine=torch", table=subjects(ids), model=DECAY, dataset=BY_ID, report=True)
    page = (view.folder / "report.html").read_text("utf-8")
    (copy := tmp_path / "read.html").write_text(re.sub("<meta http-equiv[^>]*>", "", page) + READER, "utf-8")
    seen = re.search("<title>(.*?)</title>", in_chromium(copy, tmp_path / "profile"))[1]
    assert json.loads(seen) == [ids, "s29", ["s2", *ids[:19:-1]]]


def dosed(view_of, **more):
    """Each subject has its dose at another time, from which the model rises from zero."""
    rows = [(i, t, "", y) for i in range(13) for t, y in ((0, 0), (1e-3, ""), (2, 0.5), (3, 0.9))]
    rows = sorted([*rows, *((i, 1 + i / 16, 1, "") for i in range(13))])
    table = "id,t (h),amount,y (mg)\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    events = {"<dose>": {"rows": "amount", "set": {"z": "z + amount"}}}
    model = {**DECAY, "states": {"y": 0, "z": 0}, "equations": {"y": "k*z", "z": "-k*z"}, "events": events}
    return view_of("engine=torch", table=table, model=model, dataset=BY_ID, **more)


def test_the_panels_have_events_and_units(view_of):
    index = unpacked(browser.browser(Curves(dosed(view_of))))
    (event,) = index["events"]
    assert event["counts"].tolist() == [1] * 13 and event["t"].tolist() == [1 + i / 16 for i in range(13)]
    assert (index["time"], index["columns"][0]["name"]) == ("t (h)", "y (mg)")


LOG_SCALE = """<script>setTimeout(async () => {
  while (!document.querySelector(".panels b")) await new Promise((done) => setTimeout(done, 50));
  document.querySelector("form").elements.log.click();
})</script>"""


@pytest.mark.exhaustive
def test_a_log_scale_follows_the_data_and_says_where_zero_is(view_of, tmp_path):
    page = (dosed(view_of, report=True).folder / "report.html").read_text("utf-8")
    (copy := tmp_path / "log.html").write_text(
        re.sub("<meta http-equiv[^>]*>", "", page) + LOG_SCALE, "utf-8"
    )
    drawn = in_chromium(copy, tmp_path / "profile").partition('id="browser"')[2].partition("</section>")[0]
    ticks = [float(each) for each in re.findall('text-anchor="end">([^<]*)<', drawn)]
    assert 0.02 < min(ticks) < 0.5 and "zero or less" in drawn
    assert drawn.count("<title>&lt;dose&gt; at t = 1") == 13
