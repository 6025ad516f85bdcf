"""Tiny real models and data."""

from functools import cache

import torch

from vrec.data.catalogue import Catalogue
from vrec.methods.interface import Inputs
from vrec.model.prompt import tokenise
from vrec.model.reasoner import Reasoner
from vrec.model.settings import MixtureSettings, ModelSettings
from vrec.settings import merged
from vrec.tensors import PAD

# Titles that repeat, that are prefixes of others, and that spell a special token.
TITLES = [
    *("Blue", "Blue Train", "Blue Train Live", "Blue", "Kind of Blue", "Kind of Red"),
    *("Red", "Red </s> Sky", "青い空", "Greatest Hits", "Greatest Hits", "Greatest Hits, Volume 2"),
]
CATALOGUE = Catalogue([f"item-{n}" for n in range(len(TITLES))], TITLES, [None] * len(TITLES))
HISTORIES = torch.tensor(
    [[PAD, PAD, PAD, 2], [4, 7, 1, 11], [PAD, PAD, 8, 0], [PAD, 6, 6, 9], [PAD, PAD, PAD, 6]]
)
TARGETS = torch.tensor([1, 2, 7, 0, 11])
CLASSES = (3, 5)
GROUPS = torch.tensor([[item % 3, item % 5] for item in range(len(TITLES))])
ROWS = {"history": HISTORIES, "target": TARGETS, "groups": GROUPS[TARGETS]}

MODEL = {
    "scratch": {"width": 16, "layers": 2, "heads": 2, "vocabulary": 280},
    "prompt": {"instruction": "Next?", "cue": " So:"},
    "reasoning_steps": 3,
    "softmax": "vocabulary",
}


def reasoner(*, verifiers=True, mixture=None, titles=TITLES, seed=0, **changes):
    """A model whose weights are large enough for every input to matter."""
    settings = ModelSettings(**merged(MODEL, changes))
    torch.manual_seed(seed)
    classes = CLASSES if verifiers and settings.reasoning_steps else ()
    tokens = tokenise(titles, settings.source, settings.prompt)
    model = Reasoner(settings, tokens, classes, MixtureSettings(**mixture or {}))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.25)
    return model.eval()


def distinct_prompt_tokens(model, histories):
    prompts = [tuple(prompt[prompt != PAD].tolist()) for prompt in model.prompts.build(histories.numpy())]
    return len({prompt[: end + 1] for prompt in prompts for end in range(len(prompt))})


def score(model, histories, items, perturb=None):
    """Return log p of the titles of `items`, [B] or [B, K]."""
    tensors = model.prepare(histories, items.reshape(len(items), -1))
    return model.score_titles(model.reason(tensors, perturb)).log_probs.view(items.shape)


def compute_terms(objective, rows):
    return objective(objective.collate(rows).to(next(objective.parameters()).device))


def inputs(catalogue=CATALOGUE, **tensors):
    tensors = {"train": ROWS, "valid": ROWS} | tensors
    return Inputs(lambda: catalogue, {name: (lambda value=value: value) for name, value in tensors.items()})


@cache
def demo(**settings):
    """The demo data's catalogue and splits. Only this imports Polars and DuckDB."""
    from vrec.data.assembly import assemble
    from vrec.data.dataset import as_catalogue, as_tensors
    from vrec.data.settings import DataSettings
    from vrec.data.sources import locate

    settings = DataSettings(path="demo", **settings)
    source = locate(settings)
    dataset = assemble(source, source.read(), settings)
    return as_catalogue(dataset.items), {name: as_tensors(rows) for name, rows in dataset.splits.items()}


def save_backbone(folder, titles=None, **generation):
    """Grouped key heads and an untied output layer, which `scratch` backbones lack."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import GenerationConfig, PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(titles or TITLES + demo()[0].titles, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=448, num_hidden_layers=2, tie_word_embeddings=False, **sizes)
    Qwen2ForCausalLM(config).save_pretrained(folder)
    GenerationConfig(**generation).save_pretrained(folder)
    return str(folder)
