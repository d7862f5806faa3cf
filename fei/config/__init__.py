"""Config files: parsed with source locations, merged with overrides, and built through the registries."""

from fei.config.experiment import Data, Experiment, check_config, load_config, load_data, read_model
from fei.config.json_schema import schema
from fei.config.model.section import Model

__all__ = ["Data", "Experiment", "Model", "check_config", "load_config", "load_data", "read_model", "schema"]
