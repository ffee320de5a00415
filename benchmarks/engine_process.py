"""One engine of side_by_side.py, in a process of its own: python engine_process.py ENGINE FOLDER OPTIONS

It loads the config in FOLDER with random weights, writes a line with its versions, and then answers each line of its
input with the time that the requests in it took. It imports only its engine, since vLLM has an environment of its own.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Generate = Callable[[list[list[int]], int], list[tuple[int, int]]]  # gives each answer's length, and its cached tokens


def open_monolane(folder: str, options: dict[str, Any]) -> Generate:
    from monolane import LLM, SamplingParams

    llm = LLM(folder, random_weights=True, **options)

    def generate(prompts: list[list[int]], tokens: int) -> list[tuple[int, int]]:
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
        return [(len(output.token_ids), output.stats.cached_tokens) for output in outputs]

    return generate


def open_vllm(folder: str, options: dict[str, Any]) -> Generate:
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # lets `apply_model` send our function to its own worker
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams

    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
    llm.apply_model(spread_routing)

    def generate(prompts: list[list[int]], tokens: int) -> list[tuple[int, int]]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [(len(output.outputs[0].token_ids), output.num_cached_tokens or 0) for output in outputs]

    return generate


def spread_routing(model: Any) -> None:
    """Makes a token's own embedding decide its experts, so that tokens spread over them as they do in Monolane.

    vLLM's dummy weights are all tiny, and send every token to the same few experts, which is far less to read.
    """
    for name, parameter in model.named_parameters():
        if "embed" in name:
            parameter.data.normal_()
        elif name.endswith("layernorm.weight"):
            parameter.data.fill_(1)
        elif name.endswith(("router.weight", "mlp.gate.weight")):
            parameter.data.normal_(std=0.02)


def main(engine: str, folder: str, options: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that what an engine logs is not taken for a reply
    generate = {"monolane": open_monolane, "vllm": open_vllm}[engine](folder, json.loads(options))
    versions = {name: module.__version__ for name in ("torch", "vllm") if (module := sys.modules.get(name))}
    print(json.dumps(versions), file=replies)
    for prompts, tokens in map(json.loads, sys.stdin):
        start_s, answers = time.perf_counter(), generate(prompts, tokens)
        seconds = time.perf_counter() - start_s
        lengths, cached = zip(*answers, strict=True)
        print(json.dumps({"seconds": seconds, "lengths": lengths, "cached_tokens": sum(cached)}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
