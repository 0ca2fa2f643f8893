from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from qmoe_plugin.loading.recipe import load_recipe
from qmoe_plugin.transformers import from_pretrained
from tests.convert.folders import IDS, logits_of, matrices_in
from tests.tiny import FAMILIES
from tests.transformers.outputs import assert_close

READY = sorted((Path(__file__).parents[2] / "configs" / "recipes").glob("*.yaml"))
LAYER = ["self_attn.q_proj", "mlp.gate", "mlp.experts.gate_proj", "mlp.experts.down_proj"]
NAMES = ["model.embed_tokens", "lm_head", *(f"model.layers.{n}.{x}" for n in (1, 10) for x in LAYER)]
MODULES = {
    name: [
        SimpleNamespace(name=name.replace("experts", f"experts.{n}"))
        for n in range(1 + 11 * ("experts" in name))
    ]
    for name in NAMES
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(str(tmp_path / "recipe.yaml"))

    return load


def resolved(recipe):
    return " ".join(map(str, recipe.resolve(MODULES).values()))


def test_a_bare_scheme():
    layer = "int4-g64 float int4-g64 int4-g64"
    assert resolved(load_recipe("int4-g64")) == f"int8-g64 int8-g64 {layer} {layer}"
    assert resolved(load_recipe("nvfp4")).startswith("int8-g64-sym int8-g64-sym nvfp4 float")
    assert set(resolved(load_recipe("float")).split()) == {"float"}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.ROUTER, "mlp.gate block_sparse_moe.router.layer mlp.router mlp.shared_expert_gate"),
        (Role.EMBEDDING, "model.embed_tokens lm_head backbone.embeddings language_model.lm_head"),
        (Role.OTHER, "self_attn.q_norm transformer.wpe model.visual.blocks.0.attn.qkv layers.61.eh_proj"),
        (Role.PROJECTION, "mlp.gate_proj mlp.gate_up_proj mlp.shared_expert.up_proj self_attn.kv_b_proj"),
    ],
)
def test_roles(role, names):
    assert {role_of(name) for name in names.split()} == {role}


def test_the_first_match_wins_and_a_parent_matches_whole_names_only(load):
    recipe = load('default: mxfp4\nembeddings: float\nmodules: {"*.down_proj": mxfp8, model.layers.1: nvfp4}')
    assert resolved(recipe) == "float float nvfp4 float nvfp4 mxfp8 mxfp4 float mxfp4 mxfp8"


def test_routers_are_quantized_only_by_a_pattern_of_their_own(load):
    assert resolved(load('default: float\nmodules: {"*.mlp.*": mxfp8}')).endswith("float mxfp8 mxfp8")
    assert resolved(load('default: float\nmodules: {"*.mlp.gate": mxfp8}')).endswith("mxfp8 float float")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_digest_follows_the_meaning(load, encoding):
    assert (
        load("# café\r\ndefault: INT4-G64  \r\nmodules:\r\n", encoding).digest
        == load_recipe("int4-g64").digest
    )
    first, second = (
        load(f"default: float\nmodules: {x}") for x in ("{a: mxfp4, b: nvfp4}", "{b: nvfp4, a: mxfp4}")
    )
    assert first.digest != second.digest
    assert load(first.to_yaml()) == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default: mxfp4\nmoduls: {}", "unknown key 'moduls'"),
        ("modules: {lm_head: mxfp4}", "'default' is missing"),
        ("default: int7-g64", "default: unknown scheme 'int7-g64'"),
        ("default: mxfp4\nmodules: {lm_head: fp9}", "modules: lm_head: unknown scheme 'fp9'"),
        ("default: mxfp4\ndefault: nvfp4", "'default' appears twice.*line 2"),
        ("default: mxfp4\nmodules:\n  a: float\n  a: nvfp4", "'a' appears twice"),
        ("default: mxfp4\nmodules:\n  a: float\n  'a ': nvfp4", "'a' appears twice"),
        ("default: mxfp4\nmodules:\n  *.q_proj: float", "put quotes around"),
        ("default: mxfp4\nmodules: [a]", "modules: Input should be a valid dictionary"),
        ("", "expected keys and values"),
        ("default: !!python/name:os.getcwd", "not valid YAML"),
        ("default: " + "[" * 5000, "not valid YAML"),
        ("default: 2026-13-45", "not valid YAML: month must be"),
        ("default: !!bool maybe", "not valid YAML.*maybe"),
        ("default: " + "9" * 5000, "not valid YAML"),
        ("a: &a {default: mxfp4}\n<<: [*a, *a]", "cannot merge"),
        ("default: mxfp4\nmodules: {" + "a" * 257 + ": float}", "at most 256 characters"),
        ("default: mxfp4\n" + "#" * 256_000, "limit of 256,000 bytes"),
        ('default: mxfp4\nmodules: {"*.qproj": float}', r"'\*.qproj' matches no weight.*self_attn.q_proj"),
        ('default: mxfp4\nmodules: {"*_proj": nvfp4, "*.q_proj": float}', "has no effect"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(QmoeError, match=message):
        load(text).resolve(MODULES)


@pytest.mark.parametrize(
    ("name", "message"), [("int4-g65", "unknown scheme"), ("a/b.yaml", "no recipe file")]
)
def test_a_mistyped_name_or_path(name, message):
    with pytest.raises(QmoeError, match=message):
        load_recipe(name)


# For routed experts, other projections, and the embedding and head.
PROMISED = {
    "int3-small": ("int3-g64", "int6-g64", "int6-g64"),
    "int4-attention-8bit": ("int4-g64", "int8-g64", "int8-g64"),
    "mxfp4-experts-only": ("mxfp4", "float", "float"),
    "nvfp4-experts-fp8": ("nvfp4", "fp8-channel", "float"),
}
BLOCKS = {"mxfp4": 32, "nvfp4": 16}


def plainly_rounded(values, scheme):
    """Round to nearest by the format's definition, in float64, with scales from the blocks' extremes."""
    if scheme == "fp8-channel":
        scale = values.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
        return (values / scale).to(torch.float8_e4m3fn).double() * scale
    blocks = values.unflatten(1, (-1, BLOCKS.get(scheme, 64)))
    if scheme.startswith("int"):
        low, high = blocks.aminmax(dim=2, keepdim=True)
        step = ((high - low) / (2 ** int(scheme[3]) - 1)).clamp(min=1e-30)
        return (((blocks - low) / step).round() * step + low).flatten(1)
    peak = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    scale = 2 ** (peak.log2().floor() - 2) if scheme == "mxfp4" else peak / 6
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    nearest = torch.bucketize(blocks.abs() / scale, (levels[1:] + levels[:-1]) / 2)
    return (levels[nearest] * scale * blocks.sign()).flatten(1)


@pytest.mark.parametrize("path", READY, ids=lambda path: path.name)
@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_ready_recipes_give_each_matrix_its_scheme_and_no_more_error(path, family, tiny, out):
    convert(tiny(family), out, path)
    before, after = matrices_in(tiny(family)), matrices_in(out)
    experts, projections, embeddings = PROMISED[path.stem]
    schemes = {Role.PROJECTION: projections, Role.EMBEDDING: embeddings, Role.ROUTER: "float"}
    stock = AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.float32)
    assert after.keys() == before.keys()
    for name, weight in after.items():
        scheme = experts if ".experts." in name else schemes[role_of(name)]
        values, found = before[name].dequantize().double(), weight.dequantize().double()
        plain = values if scheme == "float" else plainly_rounded(values, scheme)
        assert weight.scheme.name == scheme, name
        # Scales in bfloat16 or E4M3, and a search that favours some columns, cost a little.
        assert (found - values).norm() <= 1.1 * (plain - values).norm() + 2**-9 * values.norm(), name
        assert scheme != "float" or torch.equal(found, values), name
        matrix_of(stock, FAMILIES[family], name).copy_(found)
    assert_close(logits_of(out), stock(IDS).logits.detach())


def matrix_of(model, family, name):
    """The part of a stock model's parameter that a stored matrix fills."""
    parameters = {family.on_disk(key): x.data for key, x in model.named_parameters()}
    if ".experts." not in name:
        return parameters[f"{name}.weight"]
    experts, number, role = name.rsplit(".", 2)
    if role == "down_proj":
        return parameters[f"{experts}.down_proj"][int(number)]
    return parameters[f"{experts}.gate_up_proj"][int(number)].chunk(2)[role == "up_proj"]


def test_shipped_recipes_go_by_name_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {path.stem for path in READY} == set(PROMISED)
    assert all(load_recipe(path.stem) == load_recipe(path) for path in READY)
    with pytest.raises(QmoeError, match="shipped recipes are int3-small, int4-attention-8bit"):
        load_recipe("int3-smal")
    Path("int3-small").write_text("default: nvfp4")
    assert load_recipe("int3-small") == load_recipe("nvfp4")


def test_a_pattern_that_matches_no_module_takes_single_experts(load):
    lines = [
        "default: int4-g64",
        "modules:",
        "  '*.1.mlp.experts.down_proj': float",
        "  '*.experts.[03]': nvfp4",
    ]
    found = load("\n".join([*lines, "  '*.10.*': mxfp4"])).resolve(MODULES)
    assert {name: str(found[name]) for name in found if name not in NAMES} == {
        f"model.layers.{layer}.mlp.experts.{number}.{part}_proj": "nvfp4"
        for layer, part in [(1, "gate"), (10, "gate"), (10, "down")]
        for number in (0, 3)
    }
    for pattern, message in [
        ("*.experts.12", "matches no weight"),
        ("*.1.mlp.experts.2.down_proj", "no effect"),
    ]:
        with pytest.raises(QmoeError, match=message):
            load("\n".join([*lines, f"  '{pattern}': mxfp4"])).resolve(MODULES)


def test_single_experts_get_their_schemes_in_a_conversion_and_while_loading(source, out, load):
    recipe = load(
        "default: int4-g64-zp\nembeddings: float\nmodules: {'*.experts.1': int8-g64-zp, '*.2.up_proj': float}"
    )
    convert(source, out, recipe, Options(search=False))
    for name, weight in matrices_in(out).items():
        if ".experts." in name:
            assert weight.scheme.bits == (8 if ".experts.1." in name else 0 if ".2.up_proj" in name else 4)
    assert_close(from_pretrained(source, recipe, torch.float32)(IDS).logits, logits_of(out))
    with pytest.raises(QmoeError, match="stacks a projection's experts"):
        convert(source, out.with_name("mlx"), load("default: int4-g64\nmodules: {'*.experts.1': int8-g64}"))
