import subprocess
import sys

import pytest

from tests.support.checkpoints import write_checkpoint

# A fault costs a process its GPU context, so this runs in a process of its own. One SM is not launched, and the
# others wait for its share.
SCRIPT = """
import sys
from monolane import LLM, MonolaneError, SamplingParams
from monolane.kernel import gpu

gpu._TIMEOUT_NS = 200_000_000
launch_all = gpu.GpuKernel
gpu.GpuKernel = lambda *args, blocks, **rest: launch_all(*args, blocks=blocks - 1, **rest)
llm = LLM(sys.argv[1], backend="cuda")
for _ in range(2):
    try:
        llm.generate([1, 2, 3], SamplingParams(max_tokens=4))
    except MonolaneError as error:
        print(error)
"""


@pytest.mark.gpu
def test_a_wait_that_never_ends_is_an_error_and_no_hung_gpu(tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(write_checkpoint(tmp_path))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.stdout.count("a pass timed out on SM") == 2, result.stdout + result.stderr
