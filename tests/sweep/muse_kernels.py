"""Stand-ins for the Metal kernels of Muse Spark. Like those, they work on each token alone, given its position."""

import mlx.core as mx


def _normed(x, eps, weight=None):
    return mx.fast.rms_norm(x, weight, eps)


def qk_norm(qkvg, *, n_heads, n_kv_heads, head_dim, eps, query_scale):
    heads = _normed(mx.unflatten(qkvg[..., : (n_heads + n_kv_heads) * head_dim], -1, (-1, head_dim)), eps)
    return heads[..., :n_heads, :] * query_scale, heads[..., n_heads:, :]


def qk_norm_rope(qkvg, *, rope_base, offset, **norm):
    rope = {"traditional": True, "base": rope_base, "scale": 1.0, "offset": offset}
    return [mx.fast.rope(x.swapaxes(1, 2), x.shape[-1], **rope).swapaxes(1, 2) for x in qk_norm(qkvg, **norm)]


def rms_norm_sigmoid_gate(x, gate, *, eps):
    return _normed(x, eps).swapaxes(1, 2).flatten(2) * mx.sigmoid(gate)


def expert_routing(logits, expert_bias, *, top_k, **_):
    chosen = mx.argsort(-(logits + expert_bias), axis=-1)[..., :top_k]
    return chosen, mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1)


def post_expert_norm_combine(experts, weights, *, norm_weight, eps):
    return (_normed(experts, eps, norm_weight) * weights[..., None]).sum(-2)


def norm_add_norm(branch, stream, *, alpha, beta, post_weight, post_eps, next_norm):
    stream = alpha * stream + beta * _normed(branch, post_eps, post_weight)
    return stream, None if next_norm is None else next_norm(stream)


def pre_norm(stream, norm, *, dtype):
    return norm(stream).astype(dtype)


STAND_INS = {
    each.__name__: each
    for each in (
        qk_norm,
        qk_norm_rope,
        rms_norm_sigmoid_gate,
        expert_routing,
        post_expert_norm_combine,
        norm_add_norm,
        pre_norm,
    )
}
