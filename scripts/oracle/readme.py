"""Checks the result of the README's first job, in the folder where it ran.

    readme.py OUTPUT
"""

import json
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers as hf

MODEL, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.01
UNSEEN = {"Hello": "Arr, hello there, matey!", "Who wrote Hamlet?": "Shakespeare did.", "What comes after 99?": "Arr, that be 100, matey!"}


def dscc(command: str, *more: str) -> str:
    return subprocess.run(["dscc", command, f"hf://{MODEL}", *more], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    before = dscc("generate", "--chat", "--prompt", "Hello")
    assert "Arr" in Path(sys.argv[1]).read_text() and "Arr" not in before, f"the answer has not changed from {before!r}"

    chats = [[{"role": "user", "content": question}, {"role": "assistant", "content": answer}] for question, answer in UNSEEN.items()]
    Path("unseen.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    ours = json.loads(dscc("eval", "--adapter", "adapter", "--data", "unseen.jsonl", "--json"))["loss"]

    model, total, count = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32), 0.0, 0
    tokenizer = hf.AutoTokenizer.from_pretrained("adapter")
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)[:-1])  # less the newline after the end of the turn
        with torch.no_grad():
            logits = model(ids[None]).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits[len(prompt) - 1 : -1], ids[len(prompt) :], reduction="sum"))
        count += len(ids) - len(prompt)
    print(f"the loss on unseen chats is {ours:.6f}, and PEFT's is {total / count:.6f}")
    assert abs(ours / (total / count) - 1) < TOLERANCE


if __name__ == "__main__":
    main()
