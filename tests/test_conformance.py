"""Our arithmetic against the official code's. MAGICTIME_CONFORMANCE may name another folder of cases."""

import pytest
import torch

from tests.conformance import kit, standalone

pytestmark = pytest.mark.slow
every_case = pytest.mark.parametrize("case", kit.CASES, ids=lambda case: case["name"])


class TestWithoutComfyUI:
    @pytest.fixture(scope="class")
    @classmethod
    def route(cls):
        return standalone.Route()

    @every_case
    def test_case(self, route, case):
        with torch.no_grad():
            kit.check(case, **getattr(route, case["kind"])(case))
