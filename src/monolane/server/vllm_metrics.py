"""The same figures under vLLM's names, labels and buckets, which routers, autoscalers and dashboards look for.

Histograms add up across servers only if their buckets are the same, so these keep vLLM's, coarse as they are for us.
"""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from monolane.backends.protocol import BackendInfo
from monolane.engine.scheduler import EngineStatus
from monolane.jobs import Token
from monolane.llm.events import Finished, Started

_SECONDS = (0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TTFT_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_SECONDS, 160, 640, 2560)
_TOKEN_BUCKETS_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_SECONDS)
_REQUEST_BUCKETS_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)


class VllmMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str, info: BackendInfo, cache_tokens: int) -> None:
        self._labels = labels = {"model_name": model_name, "engine": "0"}
        self._cache_config = {
            "block_size": str(info.capacity.page_tokens),
            "num_gpu_blocks": str(cache_tokens // info.capacity.page_tokens),
            "engine": "0",
        }
        lengths = [n for power in range(9) for step in (1, 2, 5) if (n := step * 10**power) <= info.max_positions]

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, labels, registry=registry).labels(**labels)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _REQUEST_BUCKETS_S) -> Histogram:
            return Histogram(f"vllm:{name}", meaning, labels, registry=registry, buckets=buckets).labels(**labels)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, the cached ones included")
        self._generation_tokens = counter("generation_tokens", "Tokens generated")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens that came from the prefix cache")
        self._drafts = counter("spec_decode_num_drafts", "Passes that tried drafted tokens")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens that speculation guessed and tried")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right")
        answers = Counter("vllm:request_success", "Finished answers", [*labels, "finished_reason"], registry=registry)
        self._answers = {reason: answers.labels(**labels, finished_reason=reason) for reason in ("stop", "length")}
        self._ttft = histogram("time_to_first_token_seconds", "From a request to its first token", _TTFT_BUCKETS_S)
        self._gap = histogram("inter_token_latency_seconds", "From one token to the next", _TOKEN_BUCKETS_S)
        self._mean_gap = histogram("request_time_per_output_token_seconds", "Its mean in an answer", _TOKEN_BUCKETS_S)
        self._latency = histogram("e2e_request_latency_seconds", "From a request to its last token")
        self._queue_time = histogram("request_queue_time_seconds", "An answer's wait in the queue")
        self._prefill_time = histogram("request_prefill_time_seconds", "The time to the first token, less that wait")
        self._decode_time = histogram("request_decode_time_seconds", "From an answer's first token to its last")
        self._inference_time = histogram("request_inference_time_seconds", "Prefill and decode together")
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt", lengths)
        self._answer_length = histogram("request_generation_tokens", "Tokens in an answer", lengths)

    def started(self, event: Started) -> None:
        self._prompt_tokens.inc(len(event.prompt_ids))
        self._cache_queries.inc(len(event.prompt_ids))
        self._cache_hits.inc(event.cached_tokens)

    def generated(self, tokens: Sequence[Token], since_last_s: float | None) -> None:
        """Tokens that came together share the time since those before them."""
        self._generation_tokens.inc(len(tokens))
        self._drafts.inc(sum(token.drafted > 0 for token in tokens))
        self._drafted.inc(sum(token.drafted for token in tokens))
        self._accepted.inc(sum(token.accepted for token in tokens))
        if since_last_s is not None:
            for _ in tokens:
                self._gap.observe(since_last_s / len(tokens))

    def finished(self, event: Finished, queued_s: float, decode_s: float) -> None:
        stats = event.stats
        ttft_s = stats.ttft_ms / 1000
        prefill_s = max(ttft_s - queued_s, 0)
        self._answers[event.reason].inc()
        self._ttft.observe(ttft_s)
        self._latency.observe(ttft_s + decode_s)
        self._queue_time.observe(queued_s)
        self._prefill_time.observe(prefill_s)
        self._decode_time.observe(decode_s)
        self._inference_time.observe(prefill_s + decode_s)
        self._prompt_length.observe(stats.prompt_tokens)
        self._answer_length.observe(stats.generated_tokens)
        if stats.decode_tokens_per_s:
            self._mean_gap.observe(1 / stats.decode_tokens_per_s)

    def of_engine(self, status: EngineStatus) -> Iterator[Metric]:
        usage = status.pages_in_use / (status.pages_in_use + status.pages_cached + status.pages_free)
        for kind, name, meaning, value, labels in (
            (GaugeMetricFamily, "num_requests_running", "Requests in prefill or decode", status.running, self._labels),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue", status.waiting, self._labels),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of pages in use, up to 1", usage, self._labels),
            (GaugeMetricFamily, "gpu_cache_usage_perc", "An older name of the same", usage, self._labels),
            (GaugeMetricFamily, "cache_config_info", "The size of the KV pool, as labels", 1, self._cache_config),
            (
                CounterMetricFamily,
                "num_preemptions",
                "Times that pages were given up",
                status.preemptions,
                self._labels,
            ),
        ):
            family = kind(f"vllm:{name}", meaning, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            yield family
