"""Our arithmetic against the official code's. MAGICTIME_CONFORMANCE may name another folder of cases."""

import logging
from contextlib import closing

import pytest
import torch

from tests.conformance import hosted, kit, standalone

pytestmark = [pytest.mark.slow, pytest.mark.full_size]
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


class TestInComfyUI:
    @pytest.fixture(scope="class")
    @classmethod
    def route(cls, host):
        with closing(hosted.Route(host)) as route:
            yield route

    @pytest.mark.parametrize("forward", ["ours", "comfyui"])
    @every_case
    def test_case(self, route, case, forward, caplog):
        caplog.set_level(logging.INFO, "magictime_core")
        route.tuned = forward == "ours"
        with torch.inference_mode():
            kit.check(case, **getattr(route, case["kind"])(case))
        assert ("not the tuned one" in caplog.text) == (forward == "comfyui" and case["kind"] in ("unet", "sample"))
