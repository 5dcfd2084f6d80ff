"""What is installed beside this package."""


def version_of(distribution: str) -> str | None:
    import importlib.metadata  # At the top, it would be a sixth of a command's start.

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
