"""What `for_model` and the check on each call cost, beside the last release."""

import json

from common import table
from harness import python
from release import release_env

_WORKER = """
import json, statistics, sys, time
import mlx.core as mx, mlx.nn as nn
from mlx_lm.models import qwen3_moe
from kvstore_client.identity.models import ModelIdentity
from kvstore_client.ranks import Ranks

sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 64)
counts = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts", "num_experts_per_tok"), 2)
others = dict(model_type="qwen3_moe", head_dim=32, rms_norm_eps=1e-5, rope_theta=1e4, max_position_embeddings=8192)
others |= dict(decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True, tie_word_embeddings=False)
model = qwen3_moe.Model(qwen3_moe.ModelArgs(num_hidden_layers=int(sys.argv[1]), **sizes, **counts, **others))
nn.quantize(model, 32, 4)
model.eval()
mx.eval(model.parameters())

def times(action, count):
    for _ in range(count):
        started = time.process_time()
        action()
        yield (time.process_time() - started) * 1000

first, *later = times(lambda: ModelIdentity(model, None, Ranks()), 4)
checks = times(ModelIdentity(model, None, Ranks()).refresh, 41)
print(json.dumps([first, statistics.median(later), statistics.median(checks)]))
"""
_ROWS = ("The first `for_model` in a process", "A later one", "The check on each call")


def costs():
    """Times the identity of a Qwen3-MoE with next to no weights, since both read those alike."""
    rows = []
    for layers in (2, 94):
        rounds = [
            [json.loads(python(_WORKER, layers, env=env, fresh=True).communicate()[0]) for env in (release_env(), {})]
            for _ in range(3)
        ]
        for index, name in enumerate(_ROWS):
            before, now = (sorted(each[side][index] for each in rounds)[1] for side in range(2))
            rows.append([name, layers, f"{before:.3g}", f"{now:.3g}", f"{now / before:.2f}"])
    table("Identity", ["CPU time", "Layers", "The release", "Now", "Now over the release"], rows)
