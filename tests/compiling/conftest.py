from contextlib import closing

import pytest

from moeverify.compile.builder import Builder
from moeverify.ops import parse_case


@pytest.fixture(scope="session")
def builder():
    with closing(Builder()) as builder:
        yield builder


@pytest.fixture
def build(builder, subject):
    def build(name, arch="gfx942", case_id="wgrad:gated=0", using=builder):
        return using.build(using.describe(subject(name), [arch]), parse_case(case_id), arch)

    return build
