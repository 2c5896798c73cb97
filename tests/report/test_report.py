import csv
import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tiny_bundles import write_bundle

import hvexport
from hvexport import InputError
from hvexport.report.formats import markdown_text

NAME = '=1+1 <script>alert("x")</script> | [a](b) *c* é'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    def rename(manifest, _):
        manifest.labels[0] = manifest.candidates[1].layers[0].module = NAME

    folder = tmp_path_factory.mktemp("bundles")
    first = write_bundle(folder / "<b>", name=NAME, edit=rename)
    hvexport.bench(first, targets=["openvino"], seconds=0)
    return [first, write_bundle(folder / "second", trained=False)]


def test_the_page_is_self_contained_and_names_stay_text(bundles, tmp_path):
    page = Page(hvexport.write_report(bundles, tmp_path / "r.html").read_text())
    assert not page.tags & {"script", "b", "link", "img"}
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    for part in (
        *(NAME, "colours (untrained)", "Benchmarked on", "Accuracy against latency"),
        *("Latency distributions", "Error by layer", "1 of 2 layers stayed in float"),
        *("Where the time goes in openvino/fp32", "folded a scale"),
    ):
        assert part in page.text


def test_markdown_has_tables_and_names_stay_text(bundles, tmp_path):
    text = hvexport.write_report(bundles, tmp_path / "r.md").read_text()
    page = Page(MarkdownIt().enable("table").render(text))
    assert "table" in page.tags
    assert not page.tags & {"script", "b", "a", "em"}
    assert NAME in page.text


@given(st.text(" ab_*`[]()<>&#|\\!~;:/-1."))
def test_any_name_stays_text_in_a_markdown_cell(name):
    html = MarkdownIt().enable("table").render(f"| {markdown_text(name)} |\n|---|")
    assert Page(html).tags == {"table", "thead", "tr", "th"}
    assert Page(html).text.split() == name.split()


def test_csv_holds_numbers_and_no_formula(bundles, tmp_path):
    with hvexport.write_report(bundles, tmp_path / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["source"] == f"'{NAME}"
    assert float(rows[0]["latency_ms"]) == 4
    assert {row["command"] for row in rows} == {"build", "bench"}
    assert not any(row["top1"] for row in rows if "untrained" in row["source"])


@pytest.mark.parametrize("kind", ["html", "md", "csv"])
def test_only_an_earlier_report_is_replaced(bundles, tmp_path, kind):
    path = hvexport.write_report(bundles, tmp_path / f"r.{kind}")
    assert "alert" not in hvexport.write_report(bundles[1], path).read_text()
    path.write_text("my own notes")
    with pytest.raises(InputError, match="not a report"):
        hvexport.write_report(bundles, path)


def test_results_go_with_their_own_build(bundles, tmp_path):
    (stored,) = (bundles[0] / "results").iterdir()
    result = json.loads(stored.read_text())
    result["machine"]["board"] = "Other Board"
    (other := tmp_path / "other.json").write_text(json.dumps(result))
    assert (
        "Other Board" in hvexport.write_report([bundles[0], other], tmp_path / "r.md").read_text()
    )
    with pytest.raises(InputError, match="another build"):
        hvexport.write_report([bundles[1], other], tmp_path / "r.md")
