"""Tokenizer files in each family's layout, small enough for tests. All but three of the templates are published."""

import base64
import functools
import importlib.metadata
import json
from pathlib import Path

import tokenizers

_LLAMA = ["<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
_MISTRAL = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
    *("[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"),
]
_TEKKEN_CONTROLS = {"v7": 20, "v11": 22, "v13": 24}  # how many of those a version has. Version 3 lists none
# By the start of a template's name: the special tokens, of which the first two are BOS and EOS, and the other tags.
_CONTROLS = {
    "llama": (_LLAMA, []),
    "mistral": (_MISTRAL[1:], []),
    "qwen4": (["<|endoftext|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"], []),
    "glm": (
        ["[gMASK]", "<|endoftext|>", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
        [
            f"<{end}{tag}>"
            for tag in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
            for end in ("", "/")
        ],
    ),
    "deepseek": (
        ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"],
        [
            *("<｜User｜>", "<｜Assistant｜>", "<｜System｜>", "<think>", "</think>", "｜DSML｜", "<｜tool▁sep｜>"),
            *(f"<｜tool▁{tag}▁{end}｜>" for tag in ("calls", "call", "outputs", "output") for end in ("begin", "end")),
        ],
    ),
}
_TEKKEN_TOKENS = 4000
MUST_NOT_RUN = 'raise SystemExit("this file was run")'

# By their distance from the last ordinary token. As in the published file, there are gaps.
KIMI_SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 10: "<|im_system|>"}
KIMI_SPECIAL |= {17: "<|im_middle|>", 255: "[PAD]"}
KIMI_MARKUP = {11: "<|tool_calls_section_begin|>", 12: "<|tool_calls_section_end|>", 13: "<|tool_call_begin|>"}
KIMI_MARKUP |= {14: "<|tool_call_argument_begin|>", 15: "<|tool_call_end|>", 22: "<think>", 23: "</think>"}
# No wheel has Kimi's template. This one writes K2.5's format, and so prints a call's id and never its name.
KIMI_TEMPLATE = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}<|im_middle|>
  {%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- '## Return of ' ~ m.tool_call_id ~ '\\n' if m.role == 'tool' }}{{ m.content }}
  {%- for call in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ call.id -}}
    <|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>
    {{- '<|tool_calls_section_end|>' if loop.last }}
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>{{ '</think>' if thinking is false }}
{%- endif %}"""
# Nor has any Qwen4's. This one follows what servers say of it: an effort in every prompt, four words for that, no
# effort while thinking is off, no newlines around the reasoning, and XML calls.
QWEN4_TEMPLATE = """
{%- set effort = reasoning_effort | default('off' if enable_thinking is false else 'high') %}
{%- if effort not in ['off', 'low', 'high', 'xhigh'] %}{{ raise_exception('effort') }}{% endif %}
{%- if enable_thinking is defined and enable_thinking == (effort == 'off') %}{{ raise_exception('both') }}{% endif -%}
<|im_start|>system\nReasoning effort is set to {{ effort }}.{{ tools | tojson if tools }}<|im_end|>
{% for m in messages %}<|im_start|>{{ m.role }}
{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}{{ m.content }}
  {%- for call in m.tool_calls %}{{ '\\n' if not loop.first }}<tool_call>\n<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>
{% endfor %}</function>\n</tool_call>
  {%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n<think>{{ '</think>' if effort == 'off' }}{% endif %}"""
# The constants of DeepSeek-V4's encoder, with passages of our own. Running it would fail.
V4_ENCODER = '''raise SystemExit("this file was run")
dsml_token: str = "｜DSML｜"
thinking_start_token: str = "<think>"
thinking_end_token: str = "</think>"
USER_SP_TOKEN = "<｜User｜>"
ASSISTANT_SP_TOKEN = "<｜Assistant｜>"
TASKS = set(dsml_token)
REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": ("Think " "hard.\\n\\n"), "max": "Think {{ 'harder' }}.\\n\\n"}
DEFAULT_REASONING_EFFORT = "low"
TOOLS_TEMPLATE = """Call in "<{dsml_token}tool_calls>" after {thinking_end_token}:
{tool_schemas}
Keep to them.
"""
'''


def installed(package, path) -> Path:
    """A file in a wheel, which may be slow to import and need not be."""
    return Path(importlib.metadata.distribution(package).locate_file(path))


def published_template(name) -> str:
    return installed("trl", f"trl/chat_templates/{name}.jinja").read_text()


def write_family(folder, smollm2, name) -> int:
    """Saves the files of a published template's family, or of a version of Tekken. Returns the vocabulary's size."""
    folder = Path(folder)
    if name.startswith("tekken"):
        return write_tekken(folder, name.removeprefix("tekken_"))
    if name == "kimi":
        return write_kimi(folder)
    if name == "qwen4":  # the files at the top are of no use without their code
        (folder / "tokenization_qwen4.py").write_text(MUST_NOT_RUN)
        code = {"AutoTokenizer": ["tokenization_qwen4.Qwen4Tokenizer", None]}
        (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": code}))
        (folder := folder / "tokenizer-compat").mkdir()
    special, markup = next(controls for start, controls in _CONTROLS.items() if name.startswith(start))
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in markup])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": special[0], "eos_token": special[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if name == "deepseek_v4":
        (folder / "encoding").mkdir(exist_ok=True)
        (folder / "encoding/encoding_dsv4.py").write_text(V4_ENCODER)
    else:
        (folder / "chat_template.jinja").write_text(QWEN4_TEMPLATE if name == "qwen4" else published_template(name))
    return tokenizer.get_vocab_size()


@functools.cache
def published_tekken():
    """Nemo's, from mistral-common's wheel."""
    return installed("mistral-common", "mistral_common/data/tekken_240718.json")


@functools.cache
def _tekken_start():
    whole = json.loads(published_tekken().read_text())
    return whole["config"], whole["vocab"][:_TEKKEN_TOKENS]


def write_tekken(folder, version) -> int:
    """The first tokens of the published vocabulary, with a version's control tokens."""
    config, vocab = _tekken_start()
    size = len(vocab) + config["default_num_special_tokens"]
    config = config | {"version": version, "num_vocab_tokens": len(vocab), "default_vocab_size": size}
    data = {"config": config, "vocab": vocab}
    if count := _TEKKEN_CONTROLS.get(version):
        names = enumerate(_MISTRAL[:count])
        data["special_tokens"] = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in names]
    (Path(folder) / "tekken.json").write_text(json.dumps(data))
    return size


def kimi_ranks():
    """Any byte-level vocabulary serves. This is the start of Mistral's."""
    return {base64.b64decode(token["token_bytes"]): token["rank"] for token in _tekken_start()[1]}


def write_kimi(folder) -> int:
    ranks = kimi_ranks()
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (Path(folder) / "tiktoken.model").write_text("".join(lines))
    added = {
        len(ranks) + at: {"content": text, "special": at in KIMI_SPECIAL}
        for at, text in (KIMI_SPECIAL | KIMI_MARKUP).items()
    }
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    settings |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
    (Path(folder) / "tokenization_kimi.py").write_text(MUST_NOT_RUN)
    (Path(folder) / "chat_template.jinja").write_text(KIMI_TEMPLATE)
    return max(added) + 1
