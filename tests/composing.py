"""Hydra parses the same presets for each of the hundreds of configs that the tests compose."""

import pickle
from functools import cache

import omegaconf.base
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource


def parse_presets_once():
    """Only in this process: the commands that tests start use Hydra as it is."""
    sources = Plugins.instance().discover(ConfigSource)
    (packaged,) = [source for source in sources if source.scheme() == "pkg"]
    read = packaged._read_config
    pickles = {}

    def read_once(source, file):
        key = source.provider, file
        if key not in pickles:
            pickles[key] = pickle.dumps(read(source, file))
        return pickle.loads(pickles[key])  # a copy, since Hydra changes it

    packaged._read_config = read_once
    omegaconf.base.parse = cache(omegaconf.base.parse)
