import os

from paidup.cli import local_servers


def test_commands_find_local_servers_only_while_they_run(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(local_servers.folders, "cache_dir", lambda: tmp_path)

    def found(**variables):
        monkeypatch.setattr(os, "environ", variables)
        local_servers.use_unless_configured()
        return variables.get("PAIDUP_DATABASE_URL")

    with local_servers.announced(servers):
        assert found() == servers.database_url
        assert found(DATABASE_URL="postgresql://elsewhere") is None
    assert found() is None
