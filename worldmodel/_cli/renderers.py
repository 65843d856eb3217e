"""The commands that list and test renderers."""


def renderers() -> None:
    """List the installed renderers, and say why any of them is not usable."""
    from worldmodel_renderers._conformance import try_out
    from worldmodel_renderers._protocol import Traits
    from worldmodel_renderers._registry import find, installed

    width = max(map(len, installed()))
    for name in installed():
        try:
            try_out(find(name))
        except Exception as error:  # one broken package must not hide the others
            print(f"{name:<{width}}  not usable: {error}")
        else:
            print(f"{name:<{width}}  usable: {', '.join(Traits.of(find(name)).channels)}")


def check_renderer(name: str) -> int:
    """Test a renderer against exact images, and name the likely mistake if it fails.

    Args:
        name: An installed renderer, or your own as file.py:name or module:name.
    """
    from pathlib import Path

    from worldmodel_renderers import check

    from .._config.functions import import_named

    findings = check(import_named(name, Path.cwd()) if ":" in name else name)
    for test, mistake in findings.items():
        print(f"FAILED  {test}: {mistake}" if mistake else f"passed  {test}")
    return 1 if any(findings.values()) else 0
