"""A start-up check that values pass between the ranks intact, before any weight is loaded.

A driver may report peer access where an IOMMU or a PCIe switch drops or garbles the traffic. The model would then
hang or give wrong tokens. Nothing here polls, and the leader limits the time that the collectives may take.
"""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from monolane.errors import MonolaneError
from monolane.kernel.driver import GpuKernel, binary_for, target_of
from monolane.kernel.machine import WAY_OUT
from monolane.peers import Peers

BROKEN_LINK = "an IOMMU or PCIe's ACS often breaks the links between GPUs, and NCCL_P2P_DISABLE=1 keeps NCCL off them"

_WORDS = 1024  # from each rank to each other
_THREADS = 256
_SPREAD = 0x1E3779B97F4A7  # odd and large, so that words differ in both halves, and a torn one shows

# The same store as the decode kernel's, through the same kind of mapping.
STORE_SOURCE = f"""
namespace monolane {{
struct Words {{
  u64* target;
  const u64* source;
}};
DEVICE void store(const Words& words) {{
  for (int i = thread_index(); i < {_WORDS}; i += {_THREADS}) poke_system(words.target + i, words.source[i]);
}}
}}
KERNEL(monolane::Words, {_THREADS}, monolane::store)
"""


class _Words(ctypes.Structure):
    _fields_ = (("target", ctypes.c_void_p), ("source", ctypes.c_void_p))


def check_exchange(peers: Peers, device: torch.device, *, direct: bool) -> None:
    """Collective. `direct` adds stores into the other ranks' memory, which only the kernel makes."""
    words = (1 + torch.arange(peers.count * _WORDS, dtype=torch.int64, device=device)).view(peers.count, -1)
    words *= _SPREAD // peers.count**2  # their sum over the ranks stays within 63 bits
    gathered, total = torch.stack(list(peers.gather(words[peers.index]))), peers.add(words[peers.index].clone())
    if not (torch.equal(gathered, words) and torch.equal(total, words.sum(dim=0))):
        raise MonolaneError(f"the start-up check found that collectives between the ranks are wrong: {BROKEN_LINK}")
    if not direct:
        return
    inbox, addresses = peers.share(words.nbytes, device)
    own = words[peers.index]
    _store(own, [address + peers.index * own.nbytes for address in addresses])
    peers.least(0)  # all have stored
    arrived = inbox.view(torch.int64).view_as(words)
    for sender in range(peers.count):
        if not torch.equal(arrived[sender], words[sender]):
            raise MonolaneError(
                f"the start-up check found that what rank {sender} stores in the memory of rank {peers.index} does "
                f"not arrive, though the driver reports peer access: {BROKEN_LINK}; {WAY_OUT}"
            )


def _store(words: Tensor, addresses: Sequence[int]) -> None:
    """Returns when the words have been written to each address."""
    device = words.device
    if device.type == "cpu":
        for address in addresses:
            ctypes.memmove(address, words.data_ptr(), words.nbytes)
        return
    with torch.cuda.device(device):
        kernel = GpuKernel(binary_for(STORE_SOURCE, target_of(device)), device, blocks=1, threads=_THREADS)
        for address in addresses:
            kernel.launch(_Words(address, words.data_ptr())).synchronize()
