"""Compares dscc's chat templates and generation with transformers.

    generation.py DSCC [templates|smollm|families...]

`templates` compares the tokens of chats under the templates of internal/chat/testdata. `smollm` compares SmolLM2-135M-Instruct's
chat tokens, labels and greedy text. `families` compares the greedy tokens of small random models, and of one with an adapter.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from families import CASES, VOCAB, make_model
from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(__file__).resolve().parents[2] / "internal/chat/testdata"
FAMILIES = ["mistral", "smollm3", "phi3-long", "gemma2", "gpt2", "neox", "qwen3-moe"]

Chat = list[dict[str, Any]]
Results = Iterator[tuple[str, Any, Any]]  # what was compared, dscc's, and transformers'


def chat(*contents: str, system: str = "") -> Chat:
    turns = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    chat("Hello", "Hi! How can I help?"),
    chat("Name a colour.", " Blue, or 青 🙂\n", "Again, {{ please }}", "Blue", system="Be brief."),
    chat("assistant\nHi", "<think>why</think> assistant\nHi", "", "def f():\n\treturn {'a': \"b\"}\n\n"),
]


def run(dscc: str, *args: object) -> list[Any]:
    out = subprocess.run([dscc, *map(str, args)], check=True, capture_output=True, text=True).stdout
    return [json.loads(line) for line in out.splitlines()]


def tokenize(dscc: str, model: Path, folder: Path) -> list[Any]:
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in CHATS))
    return run(dscc, "tokenize", model, "--data", folder / "chats.jsonl")


def download() -> Path:
    return Path(snapshot_download(SMOLLM, allow_patterns=["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]))


def greedy(model: Any, prompt: list[int], n: int, **settings: Any) -> Any:
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=n, do_sample=False, **settings)[0, len(prompt) :].tolist()


def templates(dscc: str, folder: Path) -> Results:
    source = download()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(source)
    for path in sorted(TEMPLATES.glob("*.jinja")):
        shutil.copyfile(path, folder / "chat_template.jinja")
        want = [tokenizer.apply_chat_template(messages, chat_template=path.read_text(), return_dict=False) for messages in CHATS]
        yield path.name, [row["input_ids"] for row in tokenize(dscc, folder, folder)], want


def smollm(dscc: str, folder: Path) -> Results:
    source = download()
    tokenizer: Any = hf.PreTrainedTokenizerFast.from_pretrained(source)
    tagged = tokenizer.chat_template.replace(
        "+ message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% set text = message.content + '<|im_end|>' %}"
        "{% if message.role == 'assistant' %}{% generation %}{{ text }}{% endgeneration %}{% else %}{{ text }}{% endif %}{{ '\n' }}",
    )
    for messages, row in zip(CHATS, tokenize(dscc, source, folder), strict=True):
        yield "chat tokens", row["input_ids"], tokenizer.apply_chat_template(messages, return_dict=False)
        masked = tokenizer.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
        yield "chat labels", row["labels"], [i if counts else -100 for i, counts in zip(masked["input_ids"], masked["assistant_masks"], strict=True)]

    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    question, system, story = "What is the capital of France?", "You answer in one word. " * 12, "Once upon a time"
    for flags, prompt, settings in [
        (["--chat", "--prompt", "Hello"], tokenizer.apply_chat_template(chat("Hello"), add_generation_prompt=True), {}),
        (["--system", system, "--prompt", question], tokenizer.apply_chat_template(chat(question, system=system), add_generation_prompt=True), {}),
        (["--prompt", story, "--repetition-penalty", "1.3"], tokenizer(story), {"repetition_penalty": 1.3}),
    ]:
        (got,) = run(dscc, "generate", source, "--json", "--max-new-tokens", 40, *flags)
        want = greedy(model, prompt["input_ids"], 40, **settings)
        yield f"greedy text {flags[0]}", (got["tokens"], got["text"]), (want, tokenizer.decode(want, skip_special_tokens=True))


def families(dscc: str, folder: Path) -> Results:
    letters = {chr(ord("A") + i): i for i in range(VOCAB)}
    prompt = "JUMPINGfrog"
    for name in FAMILIES:
        torch.manual_seed(0)
        model, flags = make_model(CASES[name], folder / name), []
        (folder / name / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": letters, "merges": []}}))
        if name == "mistral":
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
            model.save_pretrained(str(folder / "adapter"))
            flags = ["--adapter", str(folder / "adapter")]
        (got,) = run(dscc, "generate", folder / name, "--json", "--prompt", prompt, "--max-new-tokens", 20, *flags)
        yield " ".join([name, *flags[:1]]), got["tokens"], greedy(model, [letters[c] for c in prompt], 20, use_cache=False)


def main() -> int:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    suites = {suite.__name__: suite for suite in (templates, smollm, families)}
    failed = 0
    for name in sys.argv[2:] or suites:
        with tempfile.TemporaryDirectory() as folder:
            try:
                for what, got, want in suites[name](sys.argv[1], Path(folder)):
                    failed += got != want
                    print(f"ok   {what}" if got == want else f"FAIL {what}\n  dscc:         {got}\n  transformers: {want}", flush=True)
            except subprocess.CalledProcessError as e:
                failed += 1
                print("FAIL", name, e.stderr.strip(), flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
