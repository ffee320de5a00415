"""The flags of `vllm serve` that are not ours, and what becomes of each. docs/vllm.md lists them for users.

A flag is written as in a usage line: alone if it is a switch, with a word if it takes a value, and with "..." if it
takes several. A switch also has its `--no-` form.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    reason: str
    usages: tuple[str, ...]
    harmless: tuple[str, ...] = ()  # values that ask for nothing, and pass even though the flag is refused


def _rule(reason: str, usages: str, harmless: str = "") -> Rule:
    return Rule(reason, tuple(f"--{usage.strip()}" for usage in usages.split(",")), tuple(harmless.split()))


ALIASES = {
    "-h": "--help",
    "-tp": "--tensor-parallel-size",
    "--tensor-parallel": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-O": "--optimization-level",
}

# These become flags of ours, in `translation.py`.
TRANSLATED = (
    "--config FILE",
    "--model MODEL",
    "--enable-prefix-caching",
    "--generation-config SOURCE",
    "--kv-cache-memory-bytes N",
    "--rope-scaling JSON",
    "--rope-theta N",
    "--speculative-config JSON",
    "--tokenizer-revision REVISION",
)

# Values of --quantization that only repeat what the checkpoint's config says.
STORED_QUANTIZATIONS = (
    *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "auto-round", "inc", "moe_wna16"),
    *("compressed-tensors", "compressed_tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4"),
)
LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
DRAFT_MODEL_METHODS = ("dflash", "dspark")  # DFlash 2 goes by the first

# These pass with a note.
UNNEEDED = (
    _rule(
        "tool calls and reasoning are always parsed, in the format of the model's chat template",
        """enable-auto-tool-choice, tool-call-parser NAME, reasoning-parser NAME, reasoning-config JSON,
        enable-reasoning""",
    ),
    _rule("a checkpoint's own code is never run", "trust-remote-code, code-revision REVISION"),
    _rule(
        "one kernel does all the decoding, so there are no graphs or backends to choose",
        """enforce-eager, compilation-config JSON, optimization-level N, kernel-config JSON,
        max-cudagraph-capture-size N, cudagraph-capture-sizes N..., cuda-graph-sizes N..., max-seq-len-to-capture N,
        attention-backend NAME, attention-config JSON, moe-backend NAME, linear-backend NAME, mamba-backend NAME,
        enable-flashinfer-autotune, disable-cascade-attn, model-impl NAME, additional-config JSON""",
    ),
    _rule(
        "prefill always goes in chunks of a size that suits the backend, and tokens are sent as they are made",
        """max-num-batched-tokens N, enable-chunked-prefill, long-prefill-token-threshold N, max-num-partial-prefills N,
        max-long-partial-prefills N, async-scheduling, num-scheduler-steps N, stream-interval N""",
    ),
    _rule(
        "the cache lays itself out, and stays in the GPU's memory",
        """block-size N, swap-space GB, prefix-caching-hash-algo NAME, disable-hybrid-kv-cache-manager,
        mamba-cache-mode MODE, mamba-block-size N, mamba-cache-dtype TYPE, mamba-ssm-cache-dtype TYPE""",
    ),
    _rule(
        "each expert is split over the tensor-parallel GPUs, and each replica holds the whole model",
        "enable-expert-parallel, enable-eplb, eplb-config JSON, all2all-backend NAME",
    ),
    _rule(
        "Monolane arranges its own processes",
        """distributed-executor-backend NAME, data-parallel-backend NAME, disable-custom-all-reduce, api-server-count N,
        disable-frontend-multiprocessing, max-parallel-loading-workers N""",
    ),
    _rule(
        "only the language model is loaded, and requests with images, audio or video are refused",
        """language-model-only, limit-mm-per-prompt JSON, mm-encoder-tp-mode MODE, mm-encoder-attn-backend NAME,
        mm-processor-cache-type TYPE, mm-processor-cache-gb GB, mm-processor-kwargs JSON, media-io-kwargs JSON,
        skip-mm-profiling, disable-chunked-mm-input, disable-mm-preprocessor-cache, allowed-local-media-path PATH""",
    ),
    _rule(
        "only the files that the model needs are fetched and read",
        "safetensors-load-strategy NAME, model-loader-extra-config JSON, ignore-patterns PATTERN..., use-tqdm-on-load",
    ),
    _rule("llguidance enforces all structured output", "guided-decoding-backend NAME, structured-outputs-config JSON"),
    _rule("the chat template gets each message's text as one string", "chat-template-content-format FORMAT"),
    _rule("it is a request's own seed that makes its answer repeatable", "seed N"),
    _rule(
        "the log never holds prompts, and --log-level chooses what it does hold",
        """disable-log-requests, enable-log-requests, disable-log-stats, max-log-len N, uvicorn-log-level LEVEL,
        disable-uvicorn-access-log, disable-access-log-for-endpoints PATHS""",
    ),
    _rule(
        "cached tokens, request ids and the tokenizer's routes are always there",
        "enable-prompt-tokens-details, enable-request-id-headers, enable-tokenizer-info-endpoint",
    ),
)

# To pass over one of these would give the operator something else than they asked for.
REFUSED = (
    _rule(
        "an FP8 KV cache covers every layer, with the checkpoint's scales or else with 1",
        "calculate-kv-scales, kv-cache-dtype-skip-layers LAYER...",
    ),
    _rule(
        "LoRA adapters are not supported; merge the adapter into the checkpoint",
        """enable-lora, lora-modules MODULE..., max-loras N, max-lora-rank N, max-cpu-loras N, lora-dtype TYPE,
        fully-sharded-loras""",
    ),
    _rule(
        "a model is split only by --tensor-parallel-size, within one node",
        "pipeline-parallel-size N, decode-context-parallel-size N, prefill-context-parallel-size N, nnodes N",
        harmless="1",
    ),
    _rule(
        "replicas on several nodes join a Ray cluster, which --ray-address names",
        """headless, node-rank N, master-addr HOST, master-port PORT, data-parallel-address HOST,
        data-parallel-rpc-port PORT, data-parallel-size-local N, data-parallel-start-rank N, data-parallel-rank N,
        data-parallel-hybrid-lb, data-parallel-external-lb""",
    ),
    _rule(
        "the weights and the cache stay on the GPU",
        "cpu-offload-gb GB, kv-offloading-size GB, kv-transfer-config JSON, kv-events-config JSON, enable-sleep-mode",
        harmless="0 0.0",
    ),
    _rule("the cache's size is set by --kv-cache-gb", "num-gpu-blocks-override N"),
    _rule("the device is chosen by --backend and CUDA_VISIBLE_DEVICES", "device NAME", harmless="auto cuda"),
    _rule(
        "only transformers' config and tokenizer files, and weights in safetensors, are read",
        "load-format NAME, config-format NAME, tokenizer-mode NAME, hf-config-path PATH, skip-tokenizer-init",
        harmless="auto hf slow mistral deepseek_v4 qwen4 safetensors fastsafetensors runai_streamer",
    ),
    _rule("set HF_TOKEN in the environment, or run `hf auth login`", "hf-token TOKEN"),
    _rule(
        "only text generation is served, with no embeddings or scores",
        "task NAME, runner NAME, convert NAME, pooler-config JSON, enable-prompt-embeds, omni",
        harmless="auto generate none",
    ),
    _rule(
        "the server speaks plain HTTP on a TCP port; put a proxy in front of it",
        "ssl-keyfile FILE, ssl-certfile FILE, ssl-ca-certs FILE, ssl-cert-reqs N, enable-ssl-refresh, uds PATH",
    ),
    _rule(
        "of CORS, only --allowed-origins can be set",
        "allow-credentials, allowed-methods JSON, allowed-headers JSON",
        harmless='["*"]',
    ),
    _rule(
        "plug-ins are not supported",
        """middleware NAME, tool-parser-plugin FILE, reasoning-parser-plugin FILE, logits-processors NAME...,
        worker-cls NAME, worker-extension-cls NAME, scheduler-cls NAME""",
    ),
    _rule("the server runs no tools itself; the client must", "tool-server ADDRESSES"),
    _rule("requests are served in the order of their arrival", "scheduling-policy NAME", harmless="fcfs"),
    _rule("a model runs with the attention window that it was trained with", "disable-sliding-window"),
    _rule(
        "replies have one form, with raw logprobs of at most 20 alternatives",
        """max-logprobs N, logprobs-mode MODE, response-role ROLE, return-tokens-as-token-ids,
        enable-force-include-usage""",
        harmless="20 raw_logprobs assistant",
    ),
    _rule(
        "there is no tracing, and the log is set by --log-format and --log-level",
        "otlp-traces-endpoint URL, collect-detailed-traces MODULE..., log-config-file FILE, enable-log-outputs",
    ),
    _rule("the API's description is always served, behind the key if there is one", "disable-fastapi-docs"),
)
