"""The HTML by which objects show themselves in a notebook."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from PIL import Image

MOST_ROWS = 40


def table(
    caption: str, columns: Sequence[str], rows: Sequence[Iterable[object]], notes: Iterable[str] = ()
) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows[:MOST_ROWS])
    more = [f"and {len(rows) - MOST_ROWS} more"] if len(rows) > MOST_ROWS else []
    below = "".join(f"<p>{escape(note)}</p>" for note in (*more, *notes))
    return f"<table><caption>{escape(caption)}</caption>{line('th', columns)}{body}</table>{below}"


def pictures(images: Mapping[str, np.ndarray]) -> str:
    """RGB bytes side by side, each above its name."""
    figures = (
        f'<figure style="display:inline-block;margin:4px"><img src="{_address(image)}" alt="{escape(name)}" '
        f'style="height:192px;image-rendering:pixelated"><figcaption>{escape(name)}</figcaption></figure>'
        for name, image in images.items()
    )
    return "".join(figures)


def data_address(kind: str, file: io.BytesIO) -> str:
    """An address that holds the image itself."""
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _address(image: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return data_address("png", file)
