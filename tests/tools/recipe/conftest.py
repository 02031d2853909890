from command_fixtures import _own_folders, autoprec, jsonl, tiny  # noqa: F401
