"""Configs: YAML files of values, checked before anything is compiled."""

from .loading import LoadedConfig, load_config
from .schema import Config

__all__ = ["Config", "LoadedConfig", "load_config"]
