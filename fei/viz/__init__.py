"""Model inspection: `draw` and `summary`. Neither allocates parameters."""

from fei.viz.drawing import draw, notebook_svg
from fei.viz.summary_table import Summary, summary

__all__ = ["Summary", "draw", "notebook_svg", "summary"]
