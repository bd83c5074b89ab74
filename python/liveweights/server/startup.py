"""The manifest of a runner, from the checkpoint that it started on."""

import json
import logging
import math
import os
import re
from typing import Any

import torch
import transformers
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_server_args
from transformers.core_model_loading import revert_weight_conversion

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.transport.disk import read_specs

logger = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "tok_embeddings.weight")


def load_format(runner: Any) -> str:
    return str(getattr(runner.load_config.load_format, "value", runner.load_config.load_format))


def startup_manifest(runner: Any, strict: bool) -> Manifest:
    specs = _from_files(runner) or _from_config(runner)
    if not specs:
        logger.warning("liveweights has no manifest for this model, so it cannot check names or completeness.")
    aliases = {}
    embeddings = [name for name in specs if name.endswith(_EMBEDDINGS)]
    if getattr(runner.model_config.hf_text_config, "tie_word_embeddings", False) and embeddings:
        aliases[_HEAD] = min(embeddings, key=len)
        specs.pop(_HEAD, None)
    overrides = json.loads(get_server_args().json_model_override_args)
    return Manifest(
        specs=specs, aliases=aliases, strict=strict and bool(specs), config=_config(runner), overrides=overrides
    )


def likely_unused(manifest: Manifest, runner: Any) -> frozenset[str]:
    """Where the loader cannot be traced: what checkpoints are known to hold beyond the model, such as MTP layers."""
    layers = getattr(runner.model_config.hf_text_config, "num_hidden_layers", math.inf)

    def is_extra(name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return name.startswith("mtp.") or "rotary_emb." in name or (layer is not None and int(layer[1]) >= layers)

    return frozenset(filter(is_extra, manifest.specs))


def _config(runner: Any) -> dict[str, Any]:
    """As the file has it. SGLang changes its own copy, for a draft or to pad heads."""
    config = runner.model_config
    try:
        return dict(transformers.PretrainedConfig.get_config_dict(config.model_path, revision=config.revision)[0])
    except Exception as error:  # SGLang starts from more places than transformers can read.
        logger.info("No config.json at %s: %s", config.model_path, error)
        return {}


def checkpoint_folder(runner: Any) -> str | None:
    """Where the tensors that it started on lie."""
    config = runner.model_config
    # These hold no weights or rank-local ones, and a dummy load must download nothing.
    if load_format(runner) in ("sharded_state", "remote", "remote_instance", "gguf") or (
        load_format(runner) == "dummy" and not os.path.isdir(config.model_path)
    ):
        return None
    loader = DefaultModelLoader(LoadConfig(download_dir=runner.load_config.download_dir))
    return str(loader._prepare_weights(config.model_path, config.revision, True)[0])


def _from_files(runner: Any) -> dict[str, Spec]:
    try:
        return read_specs(folder) if (folder := checkpoint_folder(runner)) else {}
    except Exception as error:  # SGLang reads more formats and places than a manifest can be taken from.
        logger.info("No manifest in the files of %s: %s", runner.model_config.model_path, error)
        return {}


def _from_config(runner: Any) -> dict[str, Spec]:
    """What `save_pretrained` would write for this configuration."""
    config = runner.model_config
    try:
        plain = transformers.AutoConfig.from_pretrained(
            config.model_path, revision=config.revision, trust_remote_code=False
        )
        with torch.device("meta"):
            model = getattr(transformers, plain.architectures[0])(plain).to(config.dtype)
        return {name: Spec.of(tensor) for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
    except Exception as error:  # Not every model of SGLang's is one of transformers'.
        logger.info("No manifest from the configuration of %s: %s", config.model_path, error)
        return {}
