from pystac.validation import validate_dict


def check_core_schema(stac):
    """pystac ships the core schemas. Those of extensions it would fetch, so they are left out."""
    assert validate_dict(stac, extensions=[])
