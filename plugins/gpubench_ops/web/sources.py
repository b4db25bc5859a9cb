"""The config and the warehouse, kept between requests."""

import threading
from pathlib import Path

from sqlalchemy import URL

from gpubench_ops.config import Config, find_config, load_config
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.warehouse import Warehouse, open_warehouse
from gpubench_ops.warehouse.connection import warehouse_url


class Sources:
    """An edit to the config takes effect at the next request. Neither a config nor a warehouse need exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stamp: tuple[Path, int] | None = None
        self._config: Config | None = None
        self._warehouses: dict[URL, Warehouse] = {}

    def open(self) -> tuple[Warehouse, Config | None]:
        try:
            with self._lock:
                config = self._current_config()
                url = warehouse_url(config.warehouse_url if config else None)  # a Connection may have changed
                if url not in self._warehouses:
                    self._warehouses[url] = open_warehouse(config)
                return self._warehouses[url], config
        except InputError as error:  # the server's fault, and not the visitor's
            raise TemporaryError(str(error)) from error

    def _current_config(self) -> Config | None:
        if (path := find_config()) is None:
            return None
        stamp = (path, path.stat().st_mtime_ns if path.exists() else 0)
        if stamp != self._stamp:
            self._config, self._stamp = load_config(path), stamp
        return self._config
