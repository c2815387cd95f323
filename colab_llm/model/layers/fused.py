"""One decoder layer for all the fused families, built as a `LayerSpec` describes it.

It calls the kernel backend and nothing else, so a whole step can be replayed as one graph. The
residual stream is float32.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.experts import Routing
from colab_llm.kernels.linear import Linear, Projection, fold_permutation
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.shapes import AttentionShape, GateShape, NormShape, Shape
from colab_llm.model.layers.experts import read_gated_experts
from colab_llm.model.layers.mixers import Attention, GatedDeltaNet, LayerInputs
from colab_llm.model.layers.source import ModuleWeights, Norm
from colab_llm.model.layers.spec import LayerSpec, Unfusable, top_k_of


class FusedLayer(nn.Module):
    def __init__(self, spec: LayerSpec, source: ModuleWeights, kernels: KernelBackend) -> None:
        super().__init__()
        self.spec, self._kernels = spec, kernels
        self.wide_mixer = self.wide_mlp = False  # float32 into the matmuls that might overflow
        self.mixer: Attention | GatedDeltaNet
        if isinstance(spec.mixer, AttentionShape):
            self.mixer = Attention(spec.mixer, source, kernels)
        else:
            self.mixer = GatedDeltaNet(spec.mixer, source, kernels)
        self._linears = _build_linears(spec, source, kernels)
        self.experts = None
        if spec.experts:
            logits, routing = _read_router(spec, source)
            self._linears["router"] = kernels.linear(logits)
            path = f"{source.path}.{spec.experts}"
            experts = read_gated_experts(source.at(spec.experts), path, source.weights)
            self.experts = kernels.experts(experts, spec.activation, routing)
        self._children = nn.ModuleDict(self._linears)
        self._norms = _read_norms(spec, source, kernels.dtype)
        is_scaled = hasattr(source.module, "layer_scalar")
        self._output_scale = float(source.tensor("layer_scalar")) if is_scaled else 1.0

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """x is [T, hidden size]."""
        x = self._mix_tokens(x, inputs)
        if inputs.per_layer_input is None:
            return self._feed_forward(x, self._output_scale)
        x = self._feed_forward(x, 1.0)
        gate = self._linears["per_layer_gate"].project(x)
        gated = self._kernels.gate(gate, inputs.per_layer_input, self.spec.activation)
        change = self._linears["per_layer_out"].project(gated)
        return self._kernels.rms_norm(change, *self._norms["per_layer"], x, self._output_scale)

    def _mix_tokens(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        kernels, linears, norms = self._kernels, self._linears, self._norms
        normed = kernels.rms_norm(x, *norms["input"])
        ba = linears["ba"].project(normed) if "ba" in linears else None
        mixed = self.mixer(linears["qkv"].project(normed), ba, inputs)
        out = linears["out"].project_wide if self.wide_mixer else linears["out"].project
        if "mixer_post" not in norms:
            return out(mixed, x)
        return kernels.rms_norm(out(mixed), *norms["mixer_post"], x)

    def _feed_forward(self, x: Tensor, scale: float) -> Tensor:
        kernels, norms = self._kernels, self._norms
        if self.spec.has_parallel_experts:
            for_dense, for_experts, for_router = kernels.rms_norms(x, *norms["mlp"])
            dense, mixed = self._dense(for_dense), self._experts(for_experts, for_router)
            return kernels.rms_norm_of_sum(dense, mixed, *norms["mlp_post"], x, scale)
        normed = kernels.rms_norm(x, *norms["mlp"])
        if "mlp_post" in norms:
            return kernels.rms_norm(self._dense(normed), *norms["mlp_post"], x, scale)
        if self.spec.shared_gate:
            return self._experts(normed, normed, x, shared=self._dense(normed))
        if "down" in self._linears:
            x = self._dense(normed, residual=x)
        return self._experts(normed, normed, x) if self.experts else x

    def _dense(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate_up = self._linears["gate_up"]
        inner = gate_up.project_wide(x) if self.wide_mlp else gate_up.project(x)
        return self._linears["down"].project(inner, residual)

    def _experts(
        self,
        x: Tensor,
        for_router: Tensor,
        residual: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> Tensor:
        assert self.experts
        logits = self._linears["router"].project(for_router)
        mix = self.experts.mix_wide if self.wide_mlp else self.experts.mix
        return mix(x, logits, residual, shared)

    def linear_shapes(self) -> Iterator[Shape]:
        widens = {"out": self.wide_mixer, "gate_up": self.wide_mlp}
        wide = {"down": self.wide_mlp, "per_layer_gate": True, "per_layer_out": True}
        residual = {role for role, linear in self.spec.linears if linear.residual}
        for role, linear in self._linears.items():
            if widens.get(role):
                yield from linear.widening_shapes(role in residual)
            else:
                yield from linear.shapes(role in residual, wide.get(role, False))
        if self.experts:
            yield from self.experts.shapes(self.wide_mlp)

    def other_shapes(self) -> Iterator[Shape]:
        yield self.spec.mixer
        for role, (weight, _) in self._norms.items():
            copies = len(weight) if weight.dim() == 2 else 1
            residual = role not in ("input", "mlp")
            yield NormShape(
                weight.shape[-1], weight.dtype, residual, copies, residual and copies > 1
            )
        if "per_layer" in self._norms:
            yield GateShape(self.spec.activation)

    def widen_where_needed(self) -> None:
        """Use float32, which takes more launches, where some input might overflow float16.

        Both halves get normed inputs. Of H dimensions, one aimed at a neuron gives its gate and its
        factor each sqrt(H) times what a random one does: about 3H times their mean product.
        """
        linears, (weight, eps) = self._linears, self._norms["input"]
        x = torch.randn(32, len(weight), device=weight.device)
        limit = torch.finfo(torch.float16).max / (3 * len(weight))
        residual = {role: torch.zeros_like(x) for role, each in self.spec.linears if each.residual}

        def safe(*outputs: Tensor) -> bool:
            return all(bool((each.float().abs().mean(0) < limit).all()) for each in outputs)

        # The norms run on the reference, as their kernel has not had its self-test yet.
        mixed = self.mixer.typical_output(linears["qkv"].project(EXACT.rms_norm(x, weight, eps)))
        self.wide_mixer = not safe(linears["out"].project(mixed, residual.get("out")))
        weights, eps = self._norms["mlp"]
        normed = EXACT.rms_norms(x, weights.view(-1, len(weight)), eps)
        outputs = []
        if "down" in linears:
            inner = linears["gate_up"].project(normed[0])
            outputs += [inner, linears["down"].project(inner, residual.get("down"))]
        if self.spec.has_parallel_experts:
            outputs.append(self._experts(*normed[1:]))
        elif self.experts:
            shared = outputs[-1] if self.spec.shared_gate else None
            outputs.append(self._experts(normed[0], normed[0], torch.zeros_like(x), shared))
        self.wide_mlp = not safe(*outputs)


def _build_linears(
    spec: LayerSpec, source: ModuleWeights, kernels: KernelBackend
) -> dict[str, Linear]:
    """A role at a time, since a weight takes a byte a code until it is packed."""
    roles, linears = dict(spec.linears), {}
    # An adapter's matrices keep the MLP's inner dimension in its own order.
    folds = "down" in roles and not source.is_adapted(
        *roles["gate_up"].modules, *roles["down"].modules
    )
    for role, linear in roles.items():
        if role == "gate_up" and folds:
            parts = source.projections(*linear.modules)
            parts_of_down = source.projections(*roles["down"].modules)
            gate_up, down = fold_permutation(parts, *parts_of_down)
            linears["gate_up"] = kernels.linear(gate_up, linear.activation)
            linears["down"] = kernels.linear([down])
        elif role != "down" or not folds:
            linears[role] = source.linear(kernels, linear.modules, linear.activation)
    return linears


def _read_norms(spec: LayerSpec, source: ModuleWeights, dtype: torch.dtype) -> dict[str, Norm]:
    """Those before a matmul give `dtype`, and those that join the residual stream float32."""
    norms = {
        "input": source.norm("input_layernorm", dtype),
        "mlp": source.norm(spec.mlp_norm, dtype),
    }
    after = {"mixer_post": spec.mixer_post_norm, "mlp_post": spec.mlp_post_norm}
    if spec.has_parallel_experts:
        last = after.pop("mlp_post")
        posts = [source.norm(f"{last}{suffix}") for suffix in ("_1", "_2", "")]
        norms["mlp_post"] = posts[0]._replace(weight=torch.stack([each.weight for each in posts]))
        for_experts = source.norm("pre_feedforward_layernorm_2", dtype).weight
        for_router = source.tensor("router.scale") * len(for_experts) ** -0.5
        weights = torch.stack([norms["mlp"].weight, for_experts, for_router.to(dtype)])
        norms["mlp"] = norms["mlp"]._replace(weight=weights)
    if "per_layer_gate" in dict(spec.linears):
        after["per_layer"] = "post_per_layer_input_norm"
    return norms | {role: source.norm(name) for role, name in after.items() if name}


def _read_router(spec: LayerSpec, source: ModuleWeights) -> tuple[list[Projection], Routing]:
    """The matrix of its logits, expanded if it is quantized, and what is done with them."""
    name = str(spec.router)
    router = source.at(name)
    if getattr(router, "num_group", 1) != 1:
        raise Unfusable("its experts are chosen by groups")
    matrix = f"{name}.proj" if hasattr(router, "proj") else name
    has_bias = getattr(source.at(matrix), "bias", None) is not None
    weight = source.tensor(f"{matrix}.weight")
    parts = [Projection(weight, source.tensor(f"{matrix}.bias") if has_bias else None)]
    if spec.shared_gate:
        parts.append(Projection(source.tensor(f"{spec.shared_gate}.weight")))

    def per_expert(leaf: str, default: float) -> Tensor:
        if hasattr(router, leaf):
            return source.tensor(f"{name}.{leaf}")
        return weight.new_full((len(weight),), default)

    return parts, Routing(
        top_k=top_k_of(router),
        normalize=getattr(router, "norm_topk_prob", True),
        sigmoid=hasattr(router, "e_score_correction_bias"),
        bias=per_expert("e_score_correction_bias", 0),
        scale=per_expert("per_expert_scale", getattr(router, "routed_scaling_factor", 1)),
    )
