import json
from dataclasses import replace

import pytest

from benchmarks import pace
from monolane.kernel import launch
from monolane.kernel.sim import Simulator
from tests.support.checkpoints import write_checkpoint


@pytest.mark.slow
def test_each_share_is_timed_at_its_own_pace(tmp_path, monkeypatch):
    paces, info, choose = [], Simulator().info, launch.pace_launch
    monkeypatch.setattr(Simulator, "info", replace(info, bandwidth_bytes_per_s=1e12))
    monkeypatch.setattr(launch, "pace_launch", lambda *given: paces.append(choose(*given)) or paces[-1])
    out, run = tmp_path / "pace.jsonl", f"{write_checkpoint(tmp_path)} --backend sim --context 4 --tokens 6"
    pace.main([run, "--shares", "0.5,1", "--out", str(out)])
    row = json.loads(out.read_text())
    assert list(row["swept"]) == ["0.5", "1.0"]
    chosen, half, whole = dict.fromkeys(each.ns_per_mb for each, _ in paces)
    assert (whole / half, whole / chosen) == pytest.approx((0.5, row["share"]), rel=1e-3)
