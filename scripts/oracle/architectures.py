"""Small instances of the architectures that people export, for gradients.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional

BATCH, LENGTH, VOCAB = 4, 10, 50

# Dropout this rare stays in the exported graph, but drops nothing, so that gradients can be compared.
RARE = 1e-9


@dataclass
class Architecture:
    model: nn.Module
    inputs: dict[str, Tensor]
    torchscript: bool = False


def tokens() -> Tensor:
    return torch.randint(3, VOCAB, (BATCH, LENGTH))


def padded() -> dict[str, Tensor]:
    mask = (torch.arange(LENGTH) < torch.tensor([[10], [7], [9], [4]])).long()
    return {"input_ids": tokens() * mask, "attention_mask": mask}


def images(size: int) -> Tensor:
    return torch.randn(BATCH, 3, size, size)


def from_transformers(auto: Any, kind: str, inputs: dict[str, Tensor], **sizes: Any) -> Architecture:
    config = hf.AutoConfig.for_model(kind, **sizes)
    for key, value in config.to_dict().items():
        if "drop" in key and "layerdrop" not in key and isinstance(value, float):
            setattr(config, key, RARE)
    config.use_cache = False
    return Architecture(auto.from_config(config), inputs)


def from_timm(name: str, size: int, torchscript: bool = False, **options: Any) -> Architecture:
    return Architecture(timm.create_model(name, num_classes=5, drop_rate=RARE, **options), {"x": images(size)}, torchscript)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=2, bias=False),
            nn.InstanceNorm2d(16, affine=True),
            nn.LeakyReLU(),
            nn.Dropout2d(RARE),
            nn.ConvTranspose2d(16, 8, 3, stride=2, padding=2, output_padding=1, groups=2),
        )
        self.up = nn.Sequential(nn.Conv2d(16, 8, (3, 2), padding="same"), nn.PixelShuffle(2), nn.Upsample(scale_factor=2))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        y = self.up(torch.cat([skip, self.middle(skip)], 1))
        y = functional.interpolate(y, size=(21, 30), mode="bilinear", align_corners=True)
        return functional.interpolate(y, scale_factor=0.5, mode="bicubic")


def volumes() -> Architecture:
    layers = nn.Sequential(
        nn.Conv3d(2, 6, 3, stride=(1, 2, 1), padding=1, bias=False),
        nn.BatchNorm3d(6),
        nn.ReLU(),
        nn.MaxPool3d(2, ceil_mode=True),
        nn.ConvTranspose3d(6, 4, 2, stride=2),
        nn.Flatten(2),
        nn.Conv1d(4, 8, 5, stride=3, dilation=2, groups=4),
        nn.ConvTranspose1d(8, 3, 4, stride=2, dilation=2),
        nn.AdaptiveAvgPool1d(1),
    )
    return Architecture(layers, {"x": torch.randn(BATCH, 2, 5, 7, 6)}, torchscript=True)


class Translator(nn.Module):
    pe: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.register_buffer("pe", torch.randn(LENGTH, 16))
        self.core = nn.Transformer(16, 2, 1, 1, 32, dropout=RARE, batch_first=True)
        self.head = nn.Linear(16, VOCAB)
        self.head.weight = self.embed.weight

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.core(self.embed(source) + self.pe, self.embed(target) + self.pe, tgt_mask=mask, tgt_is_causal=True)
        return functional.log_softmax(self.head(hidden), -1)


LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BOTH_SIDES = {
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))},
    **{"d_model": 16, "vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}
CAUSAL, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM

ARCHITECTURES: dict[str, Callable[[], Architecture]] = {
    # Decoders
    "gpt_neox": lambda: from_transformers(CAUSAL, "gpt_neox", padded(), **TEXT),
    "gemma2": lambda: from_transformers(CAUSAL, "gemma2", padded(), **TEXT, head_dim=8, num_key_value_heads=1, sliding_window=4),
    "bloom": lambda: from_transformers(CAUSAL, "bloom", padded(), vocab_size=VOCAB, hidden_size=16, n_layer=1, n_head=2),
    # Encoders
    "roberta": lambda: from_transformers(hf.AutoModelForMaskedLM, "roberta", padded(), **TEXT, max_position_embeddings=16),
    "deberta": lambda: from_transformers(
        hf.AutoModelForSequenceClassification, "deberta-v2", padded(), **TEXT,
        relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8, max_position_embeddings=16, pooler_hidden_size=16,
    ),
    # Encoder-decoders
    "t5": lambda: from_transformers(
        SEQ2SEQ, "t5", {**padded(), "decoder_input_ids": tokens()}, vocab_size=VOCAB, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    ),
    "bart": lambda: from_transformers(SEQ2SEQ, "bart", {**padded(), "decoder_input_ids": tokens()}, **BOTH_SIDES, max_position_embeddings=16),
    "whisper": lambda: from_transformers(
        hf.AutoModelForSpeechSeq2Seq, "whisper", {"input_features": torch.randn(BATCH, 8, 24), "decoder_input_ids": tokens()},
        **BOTH_SIDES, num_mel_bins=8, max_source_positions=12, max_target_positions=16,
    ),
    "translator": lambda: Architecture(Translator(), {"source": tokens(), "target": tokens()}, torchscript=True),
    # Vision transformers
    "vit": lambda: from_transformers(hf.AutoModelForImageClassification, "vit", {"pixel_values": images(16)}, **LAYERS, image_size=16, patch_size=4),
    "swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224", 32, img_size=32, embed_dim=8, depths=(2, 1), num_heads=(2, 2), window_size=4, drop_path_rate=RARE
    ),
    # Convolutional networks
    "resnet": lambda: from_timm("test_resnet", 64),
    "efficientnet": lambda: from_timm("test_efficientnet", 64, torchscript=True),
    "convnext": lambda: from_timm("convnext_atto", 32, depths=(1, 1, 1, 1), dims=(8, 16, 16, 16), drop_path_rate=RARE),
    "unet": lambda: Architecture(UNet(), {"x": images(12)}),
    "volumes": volumes,
}
