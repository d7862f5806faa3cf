"""Renders drawings with the Graphviz library that pygraphviz bundles, so that none has to be installed."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import graphviz

from fei.errors import BackendError, BadArgument
from fei.filesystem import PathLike, cannot_write, replacing
from fei.graph.naming import user_line

# A subprocess keeps Graphviz's warnings off the terminal, and lets Ctrl-C end a long layout.
_RENDER = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
if sys.argv[1].startswith(("png", "jp")):
    graph.graph_attr["dpi"] = graph.graph_attr.get("dpi") or "150"
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog=sys.argv[2]))
"""


class Drawing(graphviz.Digraph):  # type: ignore[misc]
    """A `graphviz.Digraph` whose `pipe`, `render`, `view` and notebook display need no `dot` program."""

    def pipe(
        self,
        format: str | None = None,
        renderer: str | None = None,
        *_: Any,
        engine: str | None = None,
        encoding: str | None = None,
        **__: Any,
    ) -> Any:
        """Returns the rendered image as bytes, or as text if an `encoding` is given."""
        format = ":".join(filter(None, [format or self.format, renderer or self.renderer])).lower()
        command = [sys.executable, "-P", "-c", _RENDER, format, engine or self.engine]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        result = subprocess.run(command, input=self.source.encode(), capture_output=True, env=env)
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines() or ["it stopped"]
            reason = next((line for line in lines if line.startswith("Error")), lines[-1]).rstrip(".")
            raise BackendError(f"Graphviz could not draw this as {format}: {reason}. A .dot file needs no layout.")
        data = _centre_text(result.stdout.decode()).encode() if format == "svg" else result.stdout
        return data.decode(encoding) if encoding else data

    def render(
        self,
        filename: PathLike | None = None,
        directory: PathLike | None = None,
        view: bool = False,
        cleanup: bool = False,
        format: str | None = None,
        *,
        outfile: PathLike | None = None,
        **options: Any,
    ) -> str:
        """Saves the DOT source and the image under the names that `graphviz` uses, and returns the image's path."""
        if outfile is not None:
            outfile = Path(directory or self.directory, outfile)
            format = format or outfile.suffix[1:]
            if filename is None:
                filename, directory = outfile.with_suffix(".gv").name, outfile.parent
        source = Path(self.save(filename, directory=directory, skip_existing=None))
        target = outfile or Path(f"{source}.{format or self.format}")
        _write(target, self.pipe(format, renderer=options.get("renderer"), engine=options.get("engine")))
        if cleanup:
            source.unlink()
        if view or options.get("quiet_view"):
            graphviz.view(target, quiet=bool(options.get("quiet_view")))
        return str(target)

    def write(self, path: PathLike) -> None:
        """Writes one file, in the format that its suffix names."""
        path = Path(path)
        format = path.suffix[1:].lower()
        if format not in ("svg", "png", "pdf", "dot", "gv"):
            raise BadArgument(f"{str(path)!r} must end in .svg, .png, .pdf or .dot.", location=user_line())
        _write(path, self.source.encode() if format in ("dot", "gv") else self.pipe(format))


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None
    with replacing(path) as draft:
        draft.write_bytes(data)


def _centre_text(svg: str) -> str:
    """Centres the text in each box. Graphviz anchors lines on the left, which is off-centre in any other font."""

    def centre(node: re.Match[str]) -> str:
        if not (outline := re.search(r'<(?:path|polygon) [^>]*\b(?:d|points)="([^"]*)"', node[0])):
            return node[0]
        xs = [float(x) for x in re.findall(r"(-?[\d.]+),", outline[1])]
        middle = f'text-anchor="middle" x="{(min(xs) + max(xs)) / 2:.2f}"'
        return re.sub(r'text-anchor="start" x="[^"]*"', middle, node[0])

    return re.sub(r'<g id="[^"]*" class="node box">.*?</g>', centre, svg, flags=re.DOTALL)
