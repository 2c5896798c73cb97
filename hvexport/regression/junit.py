"""What `check` found, as JUnit XML: one test case per recipe."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hvexport.regression.results import CheckReport
from hvexport.runtime.errors import InputError
from hvexport.runtime.records import write_atomically
from hvexport.runtime.text import printable


def check_replaceable(path: Path) -> None:
    """`--junit models/*.toml` must not overwrite a recipe."""
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1024)
        if start.strip() and b"<testsuite" not in start:
            raise InputError(f"{path} exists and is not a JUnit report: give --junit another name")


def write_junit(report: CheckReport, path: Path) -> None:
    statuses = [result.status for result in report.recipes]
    totals = {
        "name": "hvexport check",
        "tests": str(len(statuses)),
        "failures": str(statuses.count("FAILED")),
        "errors": str(statuses.count("ERROR")),
        "time": f"{sum(result.seconds for result in report.recipes):.1f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals)
    for result in report.recipes:
        # `printable` also takes out the control characters that XML cannot hold.
        name, details = printable(result.recipe), printable("\n".join(result.details()))
        case = SubElement(suite, "testcase", classname="hvexport.check", name=name)
        case.set("time", f"{result.seconds:.1f}")
        if result.passed:
            SubElement(case, "system-out").text = details
        else:
            tag = "failure" if result.error is None else "error"
            SubElement(case, tag, message=details.partition("\n")[0]).text = details
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, tostring(root, encoding="utf-8", xml_declaration=True) + b"\n")
