from xml.etree import ElementTree

from moeverify.reports.junit import junit


def test_the_body_gives_the_reason_and_then_the_command(make):
    failed = make.result("T=1", "mismatch", message="2 of 9 elements are wrong\nin <expert> 3\x1b")
    refused = make.result("T=2", "unsupported", message="it needs a GPU")
    suite = ElementTree.fromstring(junit(make.run([failed, refused], missing=["T=3"])))
    assert suite.find(".//failure").text == f"2 of 9 elements are wrong\nin <expert> 3\\x1b\n\n{failed.repro}"
    assert suite.find(".//skipped").text == "it needs a GPU"
    assert suite.find(".//error").text == "not run"
