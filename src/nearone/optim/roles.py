"""What each parameter of a model is for, which decides whether Muon or AdamW should train it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nearone.torch_internals import is_fsdp1_shard

Patterns = str | Iterable[str]
Named = tuple[str, Tensor]


class Role(NamedTuple):
    name: str
    use_muon: bool = False
    decays: bool = True


HIDDEN = Role("hidden layers", use_muon=True)
CHOSEN_FOR_MUON, CHOSEN_FOR_ADAMW = Role("named in muon=", use_muon=True), Role("named in adamw=")
EMBEDDINGS, OUTPUT, TIED = Role("embeddings"), Role("output layer"), Role("tied weights")
DEPTHWISE, OTHER = Role("depthwise kernels"), Role("other tensors")
VECTORS = Role("norms and biases", decays=False)
_ROLES = (
    *(HIDDEN, CHOSEN_FOR_MUON, CHOSEN_FOR_ADAMW),
    *(EMBEDDINGS, OUTPUT, TIED, DEPTHWISE, OTHER, VECTORS),
)
"""In the order of the parameter groups, on which checkpoints depend."""
_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs"}
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # Hugging Face's and timm's


def parameters_by_role(
    model: nn.Module, muon: Patterns = (), adamw: Patterns = ()
) -> dict[Role, list[Named]]:
    """Each parameter once, with its first name. Frozen ones count, as they may be thawed."""
    _check_model(model)
    for_muon, for_adamw = _matching(model, muon, "muon"), _matching(model, adamw, "adamw")
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False):
            owners[parameter].append((module, key))
    output = _output_layer(model)

    found: dict[Role, list[Named]] = {role: [] for role in _ROLES}
    for name, parameter in model.named_parameters():
        role = _role(parameter, owners[parameter])
        if parameter in for_muon and parameter in for_adamw:
            raise ValueError(f"Both muon= and adamw= match {name}. Narrow one of them.")
        if parameter in for_muon:
            role = CHOSEN_FOR_MUON
        elif parameter in for_adamw:
            role = CHOSEN_FOR_ADAMW
        elif parameter in output and role is HIDDEN:
            role = OUTPUT
        found[role].append((name, parameter))
    return {role: members for role, members in found.items() if members}


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"for_model tells parameters apart by their layers, so it needs the model itself; got "
            f"a {type(model).__name__}. Pass model in place of model.parameters()."
        )
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run one forward pass first.")
        if is_fsdp1_shard(parameter):
            raise ValueError(
                "FullyShardedDataParallel flattens the matrices that Muon needs. Shard the model "
                "with fully_shard, or use AdamW."
            )


def _role(parameter: Tensor, owners: list[tuple[nn.Module, str]]) -> Role:
    """Layers are known by their traits, since libraries define their own linear ones and norms."""
    module, key = owners[0]
    kind = type(module).__name__
    if _is_vector(parameter) or (key in ("weight", "bias") and "Norm" in kind):
        return VECTORS
    if len(owners) > 1:
        return TIED
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "Embed" in kind:
        return EMBEDDINGS
    is_kernel = hasattr(module, "kernel_size")
    if "weight" not in key or parameter.is_complex() or (parameter.dim() > 2 and not is_kernel):
        return OTHER
    # Each row of a depthwise kernel sees another channel, so nothing is gained by mixing them.
    is_depthwise = is_kernel and getattr(module, "groups", 1) > 1 and parameter.shape[1] == 1
    return DEPTHWISE if is_depthwise else HIDDEN


def _is_vector(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) < 2


def _output_layer(model: nn.Module) -> set[Tensor]:
    """The heads that the model declares or names. If it has none, its last layer with a weight."""
    heads: set[Tensor] = {parameter for head in _heads(model) for parameter in head.parameters()}
    if heads:
        return heads
    weights = [
        parameter
        for module in model.modules()
        for key, parameter in module.named_parameters(recurse=False)
        if key == "weight" and parameter.dim() > 1 and not isinstance(module, nn.Embedding)
    ]
    return set(weights[-1:])


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in _HEAD_NAMES:
            yield module
        for getter in _HEAD_GETTERS:
            declared = getattr(module, getter)() if hasattr(type(module), getter) else None
            heads = declared if isinstance(declared, tuple) else (declared,)
            yield from (head for head in heads if isinstance(head, nn.Module))


def _matching(model: nn.Module, patterns: Patterns, keyword: str) -> Collection[Tensor]:
    """The matrices with a name in which a pattern matches some whole parts between dots."""
    named = model.named_parameters(remove_duplicate=False)
    matrices = {name: parameter for name, parameter in named if not _is_vector(parameter)}
    found: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{keyword}= takes names such as 'blocks.0' or '*_proj', got a "
                f"{type(pattern).__name__}. model.named_parameters() has the names."
            )
        matches = {p for name, p in matrices.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(
                f"{pattern!r} in {keyword}= matches no matrix or kernel. Their names are like "
                f"{', '.join(list(matrices)[:3])}. Vectors always go to AdamW."
            )
        found |= matches
    return found
