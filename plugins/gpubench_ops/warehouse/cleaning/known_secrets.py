"""Learns secrets from old jobs and from the config, to take them out of the text that was written about them."""

import json
from functools import cached_property

from gpubench_ops.config import Config, find_config, load_config
from gpubench_ops.host.privacy.mask import Mask, mask_of_command, mask_of_place
from gpubench_ops.records.commits import short
from gpubench_ops.runner.concealing import Concealer, Document


class KnownSecrets:
    """With no config, it takes the one that gpubench finds by itself."""

    def __init__(self, config: Config | None = None) -> None:
        self._given = config
        self._masks: dict[str, Mask] = {}
        # Each value of a fingerprint's field that was changed, and what it is now.
        self.fields: dict[str, str] = {}

    @cached_property
    def _config(self) -> Config | None:
        return self._given or (load_config() if find_config() else None)

    @property
    def _listed(self) -> tuple[str, ...]:
        return self._config.show_variables if self._config else ()

    def of(self, job: Document) -> tuple[Concealer, Mask]:
        concealer = Concealer(job, self._listed)
        key = json.dumps(
            [job.get(name) for name in ("host", "task", "suite", "environment", "model", "settings")]
        )
        if key not in self._masks:
            self._masks[key] = concealer.mask() | self._configured(job)
        return concealer, self._masks[key]

    def _configured(self, job: Document) -> Mask:
        """A program may have printed what its stored job had already lost, such as a token or a `before` command."""
        mask, config = Mask(), self._config
        if not (config and job["host"] in config.hosts):
            return mask
        host, task = config.hosts[job["host"]], job.get("task") or job["suite"]
        commands = {"before": host.before, "after": host.after}
        for environment in config.environments(job["host"]):
            if environment.name == job["environment"]["name"]:
                mask |= mask_of_place(environment.place)
                commands["refresh"] = environment.refresh
        return mask | mask_of_command(commands.get(task, ()), self._listed)

    def fingerprint(self, concealer: Concealer, old: Document) -> Document:
        new = concealer.fingerprint(old)
        for before, after in ((old, new), (old.get("extra", {}), new.get("extra", {}))):
            self.fields |= {v: after[k] for k, v in before.items() if isinstance(v, str) and v != after[k]}
        return new

    def mask(self) -> Mask:
        """Returns the mask of all that has been learnt."""
        secrets = {old: new for mask in self._masks.values() for old, new in mask.replacements.items()}
        abbreviated = {short(old): new for old, new in self.fields.items()}
        return Mask(replacements=secrets | abbreviated | self.fields)
