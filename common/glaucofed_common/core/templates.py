"""Rendering of self-contained HTML pages. Templates extend `base.html`, which holds the shared style."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

SYNTHETIC_WARNING = "The images in this study are synthetic. Its figures say nothing about real eyes."


def render_template(package: str, template_name: str, **values: object) -> str:
    """Render a Jinja template, with every value HTML-escaped.

    Args:
        package: The package whose directory holds the template.
        template_name: The template's file name.
        **values: The template's variables. They are globals, so imported macros can read them too.

    Raises:
        jinja2.UndefinedError: If the template reads a variable that is not in `values`.
    """
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("glaucofed_common.core", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.globals |= values | {"SYNTHETIC_WARNING": SYNTHETIC_WARNING}
    return environment.get_template(template_name).render()
