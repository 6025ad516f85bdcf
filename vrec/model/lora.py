"""LoRA adapters, through peft. It is imported only by a model that has them."""

from typing import Any

from torch import nn

from vrec.model.settings import LoraSettings


def add_adapters(language_model: Any, settings: LoraSettings) -> None:
    """Freeze the model, and give each linear layer but the output an adapter that starts at zero."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.scale * settings.rank,  # type: ignore[arg-type]
        target_modules="all-linear",
        fan_in_fan_out=language_model.config.model_type == "gpt2",
    )
    inject_adapter_in_model(config, language_model)


def merge_adapters(model: nn.Module) -> None:
    """Fold each adapter into its layer, so that it costs nothing in search."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
