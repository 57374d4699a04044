"""The release through the nodes, from a stand-in hub."""

import pytest

from magictime_core.errors import MagicTimeError
from magictime_core.weights import release
from tests.weights.test_download import hub  # noqa: F401


def test_an_adapter_is_downloaded_once_with_progress(host, hub, monkeypatch):  # noqa: F811
    from magictime_core.comfyui.loader import path_of

    seen, file = [], release.ADAPTERS["spatial"]
    hub.publish(file.repo, file.path, b"weights")
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda done, total, *_, **__: seen.append((done, total)))
    path = path_of("spatial", "release")
    assert path == path_of("spatial", "release") == host.models / "magictime/magic_adapter_s.ckpt"
    assert len(hub.transfers) == 1 and seen[-1] == (7, 7)
    path.unlink()


def test_the_users_own_motion_module_is_reused(host, hub):  # noqa: F811
    from magictime_core.comfyui.loader import path_of

    (own := host.models / "animatediff_models/v3_sd15_mm.ckpt").parent.mkdir(exist_ok=True)
    own.touch()
    assert path_of("motion_module", "release") == own and not hub.transfers
    own.unlink()


def test_a_style_goes_with_the_other_checkpoints_and_is_checked(host, hub):  # noqa: F811
    file = release.STYLES["ToonYou"]
    hub.publish(file.repo, file.path, b"<html>Sign in</html>")
    with pytest.raises(MagicTimeError, match="is a web page"):
        host.call("MagicModelLoader", name="ToonYou")
    (host.models / "checkpoints" / file.name).unlink()
    hub.refusal = 403
    with pytest.raises(MagicTimeError, match=r"answered 403.*checkpoints.ToonYou_beta6"):
        host.call("MagicModelLoader", name="ToonYou")
