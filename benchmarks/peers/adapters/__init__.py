"""One adapter per peer. Load only one per process: several keep their configuration in module globals."""

import logging
import os

from adapters.base import Peer
from adapters.mlx_lm import MlxLm
from adapters.sglang import Sglang
from adapters.tailrace import Tailrace
from adapters.transformers import Transformers
from adapters.vllm import Vllm

PEERS: dict[str, type[Peer]] = {peer.package: peer for peer in (Vllm, Sglang, Transformers, MlxLm, Tailrace)}


def load_peer(name: str) -> Peer:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.disable(logging.CRITICAL)
    return PEERS[name]()
