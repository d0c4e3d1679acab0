from tests.node.pods import anyones_api, api  # noqa: F401
