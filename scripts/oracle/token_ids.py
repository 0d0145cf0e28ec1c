"""Compare dscc's token ids and decoded text with the tokenizers library's on varied lines, and with transformers' where it overrides the file.

    go build -o out/tokens ./scripts/oracle/tokens
    python scripts/oracle/token_ids.py out/tokens

Published tokenizers are downloaded. Those of the larger families are trained here, in their styles.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m", "google-bert/bert-base-uncased",
             "google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-t5/t5-small"]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN = LLAMA3.replace("{1,3}", "")
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

SECOND = "of light"  # the second text of every pair
WORDS = """the of and to in that it is was for light rays colours refraction Tokenization unbelievably HTTPServer camelCase snake_case
don't I'm we'll THEY'RE It'S it’s o'clock 'ſ U.S.A. e.g. 0 7 42 2024 3.14159 1,000,000 0xFF 1e-9 ½ ² Ⅷ ٣٤ ४२ $5 50% #tag @you a@b.example
naïve café Straße İstanbul ıI ǅ ΟΔΥΣΣΕΥΣ αβγς Привет ёж שָׁלוֹם مرحبا ﷺ नमस्ते क़ি தமிழ் สวัสดี น้ำ 你好 世界 𠀀 こんにちは ｶﾞｷ が 안녕하세요 ㄱㅏ Việt
ﬁ ＡＢＣ ™ Å … — « » ¿ 。 、 😀 👍🏽 👩‍👩‍👧 🇫🇷 ❤️ ▁ ▁▁x Ġ ## ##ing <0x41> <s> </s> <unk> <mask> <pad> [CLS] [MASK] [mask] <extra_id_0> ＜/s＞
<|endoftext|> <|im_start|> <|im_end|> <|im_ <left> <right> <word> <Norm> <norm> <think> <more>
def f(x): return x**2 {"a":[1,2]} <div/> a+=b; // /* */ \\n ... !!! ?! --- ``` ~^|""".split()  # noqa: SIM905 (a list would fill pages)
GAPS = [" "] * 20 + ["", "", "  ", "   ", " " * 9, "\t", "\n", "\n\n", "\r\n", " \n ", ", ", ". ",
        *"\x00\x0b\x1c\x7f\x85\xa0\xad\u200b\u2003\u2028\u3000\ufeff\ufffd"]
# Each library has the tables of another version of Unicode, so only characters that all know are drawn.
CHARACTERS = [chr(c) for c in range(0x3400) if unicodedata.ucd_3_2_0.category(chr(c)) == unicodedata.category(chr(c)) != "Cn"]


def lines(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)

    def word() -> str:
        kind, text = rng.random(), rng.choice(WORDS)
        if kind < 0.08:
            at = rng.randrange(len(CHARACTERS))
            return "".join(rng.choices(CHARACTERS[at : at + 60], k=rng.randint(1, 6)))
        if kind < 0.09:
            return text + "".join(chr(rng.randrange(0x300, 0x34F)) for _ in range(rng.choice([1, 3, 40])))
        if kind < 0.10:
            return text * rng.randint(2, 40)
        return unicodedata.normalize("NFD", text) if kind < 0.15 else text.upper() if kind < 0.2 else text

    def line() -> str:
        parts = [part for _ in range(rng.randint(1, 20)) for part in (rng.choice(GAPS), word())] + [rng.choice(GAPS)]
        return "".join(parts[rng.random() < 0.8 : len(parts) - (rng.random() < 0.8)])

    return ["", " ", "\n"] + [line() for _ in range(count - 3)]


def trained(model: Any, trainer: Any, normalizer: Any, pre_tokenizer: Any, decoder: Any, processor: Any = None) -> Any:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder, tokenizer.post_processor = normalizer, pre_tokenizer, decoder, processor
    tokenizer.train_from_iterator(lines(300, seed=1), trainer)
    tokenizer.add_special_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), AddedToken("<word>", single_word=True)])
    tokenizer.add_tokens([AddedToken("<Norm>", normalized=True), AddedToken("<think>", normalized=False), AddedToken("light", single_word=True)])
    return json.loads(tokenizer.to_str())


def styles() -> Iterator[tuple[str, Any]]:
    """Yield the tokenizer.json of each style."""
    n, p, d = normalizers, pre_tokenizers, decoders
    common: dict[str, Any] = {"vocab_size": 1500, "show_progress": False, "special_tokens": ["<unk>", "<s>", "</s>"]}
    with_bytes = common | {"special_tokens": common["special_tokens"] + [f"<0x{b:02X}>" for b in range(256)]}
    bos = processors.TemplateProcessing(single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)])

    def bytes_not_added(spec: Any) -> Any:
        return spec | {"added_tokens": [token for token in spec["added_tokens"] if not token["content"].startswith("<0x")]}

    normalizer: Any
    for name, pattern, normalizer in [("llama3", LLAMA3, None), ("qwen", QWEN, n.NFC()), ("tekken", TEKKEN, None)]:
        spec = trained(models.BPE(ignore_merges=name != "qwen"), trainers.BpeTrainer(**common, initial_alphabet=p.ByteLevel.alphabet()), normalizer,
                       p.Sequence([p.Split(Regex(pattern), "isolated"), p.ByteLevel(add_prefix_space=False, use_regex=False)]), d.ByteLevel(),
                       processors.Sequence([processors.ByteLevel(), bos]))
        del spec["model"]["merges"][-300:]  # so that only ignore_merges reaches some words
        yield name, spec
    spaces = [d.Replace("▁", " "), d.ByteFallback(), d.Fuse()]
    for name, normalizer, pre_tokenizer, strip in [
        ("llama2", n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), None, 1),
        ("mistral", None, p.Metaspace(prepend_scheme="first", split=False), 1),
        ("gemma", n.Replace(" ", "▁"), p.Split(" ", "merged_with_previous"), 0),
    ]:
        spec = trained(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True), trainers.BpeTrainer(**with_bytes, limit_alphabet=150),
                       normalizer, pre_tokenizer, d.Sequence([*spaces, d.Strip(" ", left=strip)]), bos)
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        yield name, bytes_not_added(spec)
    spec = trained(models.BPE(), trainers.BpeTrainer(**with_bytes, limit_alphabet=150),
                   n.Sequence([n.NFKC(), n.Replace(Regex(" {2,}"), " "), n.Strip()]), p.Metaspace(),
                   d.Sequence([d.ByteFallback(), d.Metaspace()]))
    scores = [[token, -1.0 - rank % 7] for token, rank in spec["model"]["vocab"].items()]  # Many paths tie.
    yield "unigram with bytes", bytes_not_added(spec) | {"model": {"type": "Unigram", "unk_id": 0, "vocab": scores, "byte_fallback": True}}
    yield "suffixes", trained(models.BPE(unk_token="<unk>", fuse_unk=True),
                              trainers.BpeTrainer(**common, limit_alphabet=150, end_of_word_suffix="</w>"),
                              n.Sequence([n.NFKD(), n.StripAccents(), n.Lowercase()]), p.Whitespace(), d.BPEDecoder(),
                              processors.BertProcessing(("</s>", 2), ("<s>", 1)))
    yield "prefixes", trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**common, limit_alphabet=150, continuing_subword_prefix="##"),
                              n.NFD(), p.Sequence([p.CharDelimiterSplit(" "), p.Punctuation("merged_with_next"), p.Digits()]), d.WordPiece())
    yield "words", trained(models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**common), None,
                           p.Sequence([p.Split(Regex(r"\S+"), "removed", invert=True), p.Punctuation("contiguous"), p.ByteLevel()]), None)


def save(folder: Path, spec: Any, model_type: str = "", config: Any = None) -> Path:
    folder.mkdir()
    for name, content in [("tokenizer.json", spec), ("config.json", {"model_type": model_type}), ("tokenizer_config.json", config or {})]:
        (folder / name).write_text(json.dumps(content))
    return folder


def differs(program: str, name: str, folder: Path, reference: Any, texts: list[str]) -> bool:
    reference.no_padding()
    reference.no_truncation()
    run = subprocess.run([program, folder, SECOND], input="\n".join(map(json.dumps, texts)), stdout=subprocess.PIPE, encoding="utf-8", check=True)
    wrong = 0
    for text, line in zip(texts, run.stdout.split("\n")[:-1], strict=True):
        got = json.loads(line)
        ids, single, pair = reference.encode(text, add_special_tokens=False).ids, reference.encode(text).ids, reference.encode(text, SECOND)
        decoded = reference.decode(ids, skip_special_tokens=False)
        want = {"ids": ids, "single": single, "pair": pair.ids, "types": pair.type_ids, "text": decoded, "streamed": decoded,
                "skipped": reference.decode(single)}
        if keys := [key for key in want if got[key] != want[key]]:
            wrong += 1
            if wrong <= 2:
                print(f"  {keys[0]} of {text!a}:\n    dscc {got[keys[0]]!a}\n    want {want[keys[0]]!a}")
    print(f"{name}: {len(texts) - wrong} of {len(texts)} lines agree")
    return wrong > 0


def cases(scratch: Path) -> Iterator[tuple[str, Path, Any]]:
    """Yield each folder, with the tokenizer that dscc must agree with."""
    specs = {}
    for name in PUBLISHED:
        folder = Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "special_tokens_map.json"]))
        specs[name] = json.loads((folder / "tokenizer.json").read_text())
        yield name, folder, Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, spec in styles():
        specs[name] = spec
        yield name, save(scratch / name, spec), Tokenizer.from_str(json.dumps(spec))

    def listed(spec: Any) -> Any:
        more = {"content": "<more>", "special": True, "normalized": False, "rstrip": True}
        tokens = {token["id"]: {key: token[key] for key in token if key != "id"} for token in spec["added_tokens"]}
        return {"added_tokens_decoder": tokens | {max(len(spec["model"]["vocab"]), max(tokens) + 1): more}}

    llama = {"tokenizer_class": "LlamaTokenizer"}
    for i, (name, model_type, config) in enumerate([
        ("llama2", "llama", llama), ("llama2", "llama", llama | {"legacy": True}), ("llama2", "llama", llama | {"add_prefix_space": False}),
        ("llama2", "phi3", llama), ("llama2", "mistral", llama), ("llama3", "llama", llama | {"add_bos_token": False, "pad_token": "<pad>"}),
        ("qwen", "qwen3", {"eos_token": "<|im_end|>", "pad_token": None, "unk_token": None, "additional_special_tokens": ["<|im_start|>"]}),
        ("gemma", "gemma2", {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}),
        ("google-bert/bert-base-cased", "bert", {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}),
        ("FacebookAI/roberta-base", "roberta", {"add_prefix_space": True}),
    ]):
        folder = save(scratch / str(i), specs[name], model_type, config | listed(specs[name]))
        yield f"{name} as {model_type}, with {config}", folder, AutoTokenizer.from_pretrained(folder).backend_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="built from scripts/oracle/tokens")
    parser.add_argument("--lines", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the names of the tokenizers")
    args = parser.parse_args()
    texts = lines(args.lines, args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        failures = sum(differs(args.program, *case, texts) for case in cases(Path(scratch)) if re.search(args.only, case[0]))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
