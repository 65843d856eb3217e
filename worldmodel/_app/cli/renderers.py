"""The commands that list and test renderers."""

from collections.abc import Iterator


def renderers() -> None:
    """List the installed renderers, and say why any of them is not usable."""
    for line in describe_renderers():
        print(line)


def describe_renderers() -> Iterator[str]:
    from worldmodel_renderers._conformance import try_out
    from worldmodel_renderers._protocol import Traits
    from worldmodel_renderers._registry import find, installed

    from ..._render.choice import AUTO, choose, platform

    width = max(map(len, installed()))
    for name in installed():
        try:
            try_out(find(name))
        except Exception as error:  # one broken package must not hide the others
            yield f"{name:<{width}}  not usable: {error}"
        else:
            yield f"{name:<{width}}  usable: {', '.join(Traits.of(find(name)).channels)}"
    yield f"{AUTO:<{width}}  chooses {choose()} on this {platform().upper()}"


def check_renderer(name: str) -> int:
    """Test a renderer against exact images, and name the likely mistake if it fails.

    Args:
        name: An installed renderer, or your own as file.py:name or module:name.
    """
    from pathlib import Path

    from worldmodel_renderers import check

    from ..._render.choice import AUTO, choose
    from ..config.loading import import_named

    name = choose() if name == AUTO else name
    findings = check(import_named(name, Path.cwd()) if ":" in name else name)
    for test, mistake in findings.items():
        print(f"FAILED  {test}: {mistake}" if mistake else f"passed  {test}")
    return 1 if any(findings.values()) else 0
