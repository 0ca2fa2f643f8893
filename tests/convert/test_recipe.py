from pathlib import Path

import pytest

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.recipe import load_recipe
from tests.convert.folders import logits_of
from tests.tiny import relative_error

READY = sorted((Path(__file__).parents[2] / "configs" / "recipes").glob("*.yaml"))
LAYER = ["self_attn.q_proj", "mlp.gate", "mlp.experts.gate_proj", "mlp.experts.down_proj"]
MODULES = ["model.embed_tokens", "lm_head", *(f"model.layers.{n}.{x}" for n in (1, 10) for x in LAYER)]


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


@pytest.mark.parametrize("path", READY, ids=lambda path: path.name)
@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_ready_recipes_convert(path, family, tiny, out):
    convert(tiny(family), out, path)
    assert relative_error(logits_of(out), logits_of(tiny(family))) < 0.4
