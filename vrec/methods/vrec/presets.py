"""Groups of settings: the defaults that suit each kind of backbone, and the authors' released code."""

from typing import Any

FOR_PRETRAINED: dict[str, Any] = {
    "pretrain": {"epochs": 10, "learning_rate": 1e-3, "patience": 2},
    "joint": {"epochs": 3, "learning_rate": 5e-5, "chain_rows": True},
}

FOR_SCRATCH: dict[str, Any] = {
    "rl": {"noise": 0.1, "learning_rate": 1e-5},  # at 1e-4 it undoes a third of the warm-up's NDCG
    "pretrain": {"epochs": 10, "learning_rate": 3e-3, "patience": 2},
    "joint": {"epochs": 4, "learning_rate": 3e-4, "weight_decay": 0.5, "patience": 2},
}

_RELEASED_SCHEDULE = {
    "epochs": 3,
    "batch_size": 128,
    "chain_rows": False,
    "ramp_steps": 20,
    "weight_decay": 0.0,
    "max_gradient_norm": 1.0,
    "patience": 1,
    "select": "loss",
}

RELEASED: dict[str, Any] = {
    "model": {
        "softmax": "vocabulary",
        "placeholder": True,
        "dropout": 0.0,
        "max_train_tokens": 512,
        "prompt": {"max_title_tokens": 125},  # 128 new tokens, with the quotes and the ending
    },
    "verifier": {
        "aspects": ["title", "collaborative"],
        "depth": 0,
        "router": True,
        "scale_input": False,
        "adjustment": "released",
    },
    "loss": {"beta": 1.0, "gamma": 1.0, "weigh_by_router": True, "monotonicity": "released"},
    "decoding": {"beams": 10, "length_penalty": 1.0, "item_score": "title"},
    "warmup": _RELEASED_SCHEDULE | {"learning_rate": 3e-4},
    "rl": {"epochs": 0},
    "pretrain": _RELEASED_SCHEDULE | {"learning_rate": 1e-4, "mode": "end_to_end", "positives": "all"},
    "joint": _RELEASED_SCHEDULE | {"learning_rate": 5e-5, "positives": "all"},
}
