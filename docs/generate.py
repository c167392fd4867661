"""Writes the pages and images that are generated from the code. `make docs` runs it."""

from collections.abc import Iterator
from pathlib import Path

import ratioflax as rf
from ratioflax.experiment.config import schema
from ratioflax.experiment.reporting import plots
from ratioflax_registry.entry import SYMBOLS, Entry
from ratioflax_registry.lookup import get_entry

DOCS_DIRECTORY = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. -->"

CATALOGUE_INTRODUCTION = """\
# The catalogue

Many entries follow Helgerth and Christmann, *Ratio-based Loss Functions* (arXiv 2605.05808), of
which we had the abstract and the figure captions. A **stated** formula stands in those captions. A
**reconstructed** one is our reading of a family that they name or imply, and may differ from the
paper's, most likely by a constant factor. The others are **standard**. The link, the offset and
the output scale are this project's own design.

Properties are those at the defaults. A domain applies after the offset is added. In the formulas:
"""


CONFIG_SECTIONS = {
    "data": schema.DataConfig,
    "train": schema.TrainConfig,
    "parallel": schema.ParallelConfig,
}


def group_entries() -> dict[str, list[Entry]]:
    """Returns the registry's entries by family, which is the module that declares them."""
    families: dict[str, list[Entry]] = {}
    for entry in map(get_entry, rf.list_losses()):
        families.setdefault(entry.function.__module__.rpartition(".")[2], []).append(entry)
    return dict(sorted(families.items(), key=lambda item: item[0] == "distance"))


def render_catalogue() -> Iterator[str]:
    """Yields the lines of catalogue.md."""
    yield CATALOGUE_INTRODUCTION
    yield from (f"- `{definition}`" for definition in SYMBOLS.values())
    for family, entries in group_entries().items():
        yield f"\n## {family.replace('_', '-').capitalize()} losses"
        if entries[0].per_sample:
            yield "\n[Losses over whole samples](samples.md) explains how they are called."
        else:
            yield f"\n![Their curves and gradients](pictures/{family}.png)"
        for entry in entries:
            yield f"\n### {entry.name}\n\n{entry.description}\n"
            for label, text in entry.describe_fields():
                yield f"- {label}: " + (f"`{text}`" if label == "formula" else text)


def render_settings() -> Iterator[str]:
    """Yields the lines of settings.md."""
    yield "# Settings\n\n[Config and commands](commands.md) has the other sections."
    for name, section in CONFIG_SECTIONS.items():
        yield f"\n## {name}\n\n{section.__doc__}\n"
        yield "| key | default | meaning |\n| --- | --- | --- |"
        fields = section.model_fields
        for key in sorted(fields, key=lambda key: key not in section.__annotations__):
            default = "" if fields[key].default in (None, (), {}) else f"`{fields[key].default}`"
            description = " ".join(str(fields[key].description).split()).replace("|", "&#124;")
            yield f"| `{name}.{key}` | {default} | {description} |"


def render_pages() -> dict[str, str]:
    """Returns the text of each generated page, by filename."""
    lines = {"catalogue.md": render_catalogue(), "settings.md": render_settings()}
    return {filename: "\n".join([NOTICE, *lines[filename], ""]) for filename in lines}


if __name__ == "__main__":
    for filename, text in render_pages().items():
        (DOCS_DIRECTORY / filename).write_text(text, "utf-8")
    plotted = {name: [entry.name for entry in entries] for name, entries in group_entries().items()}
    del plotted["per_sample"]
    plotted["overview"] = ["huber_log", "lpre", "mape", "hampel_lare"]
    for name, loss_names in plotted.items():
        image = plots.plot_loss_curves([rf.get_loss(loss_name) for loss_name in loss_names])
        (DOCS_DIRECTORY / "pictures" / f"{name}.png").write_bytes(image)
