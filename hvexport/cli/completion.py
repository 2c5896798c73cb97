"""The values that a shell offers on Tab. Where none fits, it offers files."""

from hvexport.zoo.catalog import CATALOG


def models() -> list[str]:
    return list(CATALOG)


def targets() -> list[str]:
    from hvexport.runtime.sessions import TARGETS

    return list(TARGETS)


def precisions() -> list[str]:
    from hvexport.runtime.metrics import PRECISIONS

    return ["auto", *PRECISIONS]
