"""Three epochs of the toy task."""


def get_config():
    from tests.toy_project import defaults

    return defaults()
