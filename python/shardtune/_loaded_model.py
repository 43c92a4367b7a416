"""Saves a model that transformers or PEFT has loaded, and gives it the trained weights afterwards."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ._arguments import Flags
from ._errors import UsageError

# PEFT's own tensors, and the wrappers that it puts into the names of the base's.
ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def is_peft_model(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def check(model: Any) -> None:
    if not (hasattr(model, "save_pretrained") and hasattr(model, "state_dict")):
        raise UsageError(f"model must be a name, a folder or a model of transformers, not a {type(model).__name__}")
    base = base_of(model)
    owner = next(cls for cls in type(base).__mro__ if "forward" in vars(cls))
    if not owner.__module__.startswith("transformers"):
        raise UsageError(f"{owner.__name__}.forward cannot be honoured: only a model's weights and config are used")
    if not is_peft_model(model):
        if any(ADAPTER_TENSOR.search(name) for name, _ in model.named_parameters()):
            raise UsageError("the model has an adapter's layers; pass the PeftModel around it, or unload the adapter")
        return
    if len(model.active_adapters) != 1:
        raise UsageError("the model has several active adapters; choose one with set_adapter")
    if any(getattr(module, "merged_adapters", None) for module in base.modules()):
        raise UsageError("the model's adapter is merged; call unmerge_adapter, or pass the result of merge_and_unload")
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if name := next((name for name in trained if not ADAPTER_TENSOR.search(name)), None):
        raise UsageError(f"{name} requires a gradient but is no part of the adapter; name it in modules_to_save")
    (active,) = model.active_adapters
    own = {name: tensor.requires_grad for name, tensor in model.named_parameters() if f".{active}." in f"{name}."}
    # An adapter that was loaded for inference is frozen whole, and the trainer is given it in order to train it.
    if any(own.values()) and (name := next((name for name, trains in own.items() if not trains), None)):
        raise UsageError(f"{name} requires no gradient, but an adapter always trains whole; unfreeze it")


def save_base(model: Any, folder: Path) -> None:
    """Saves the weights as they are in memory, without the adapter and without changing the model."""
    if not is_peft_model(model):
        model.save_pretrained(folder)
        return
    base = base_of(model)
    tensors = base.state_dict().items()
    own = {WRAPPER.sub("", name): tensor for name, tensor in tensors if not ADAPTER_TENSOR.search(name)}
    # For a quantised model, `save_pretrained` drops its argument `state_dict` and calls this method.
    base.state_dict = own.copy
    try:
        base.save_pretrained(folder)
    finally:
        del base.state_dict


def save_adapter(model: Any, folder: Path) -> None:
    (name,) = model.active_adapters
    # The base is saved whole, so PEFT need not ask the Hub whether its embedding has changed.
    model.save_pretrained(str(folder), selected_adapters=[name], save_embedding_layers=False)
    if name != "default":
        for path in list((folder / name).iterdir()):
            path.replace(folder / path.name)
        (folder / name).rmdir()


def freezing_flags(model: Any) -> Flags:
    """Returns the flag that freezes the parameters that require no gradient."""
    # Integers are the codes of quantised weights, which never require one.
    parameters = [(name, tensor) for name, tensor in model.named_parameters() if tensor.is_floating_point()]
    trained = [name for name, tensor in parameters if tensor.requires_grad]
    if len(trained) == len(parameters):
        return {}
    if not trained:
        raise UsageError("no parameter of the model requires a gradient; call model.requires_grad_()")
    return {"unfrozen_parameters": f"^({'|'.join(map(re.escape, trained))})$"}


def are_equal(model: Any, other: Any) -> bool:
    if not (hasattr(model, "state_dict") and hasattr(other, "state_dict")):
        return False
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].cpu().equal(theirs[name].cpu()) for name in ours)


def load_trained(model: Any, folder: Path) -> None:
    """Puts the weights of `folder` into the model, as training under TRL leaves them there."""
    if is_peft_model(model):
        model.load_adapter(str(folder), model.active_adapters[0], is_trainable=True)
        return
    trained = type(model).from_pretrained(folder).state_dict()
    # `load_state_dict` would copy some tensors before it failed.
    if _shapes(trained) != _shapes(model.state_dict()):
        raise ValueError("the trained model has other tensors")
    model.load_state_dict(trained)


def _shapes(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}
