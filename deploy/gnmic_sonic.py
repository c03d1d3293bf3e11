"""Prints gnmic's config with a path for each port of each SONiC switch, in place of {port}."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

PORT = "{port}"


def read_switch(path: Path) -> tuple[str, list[str]]:
    """Its hostname and its ports. The rest of the file holds credentials, and is not used."""
    try:
        config = json.loads(path.read_bytes())
        return config["DEVICE_METADATA"]["localhost"]["hostname"], list(config["PORT"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: expected a config_db.json with a hostname and a PORT table ({error})") from None


def fill_in(config: dict[str, Any], ports: dict[str, list[str]]) -> None:
    """Gives each switch its own copy of the subscriptions that have {port} in a path."""
    targets, subscriptions = config["targets"], config["subscriptions"]
    by_port = [name for name, one in subscriptions.items() if any(PORT in path for path in one.get("paths", ()))]
    templates = {name: subscriptions.pop(name) for name in by_port}
    # gnmic gives every subscription to a target that lists none, which would be those of the other switches too.
    if unbound := [name for name, target in targets.items() if not (target or {}).get("subscriptions")]:
        raise ValueError(f"the target {unbound[0]} lists no subscriptions; list those of its vendor")
    sonic = [name for name, target in targets.items() if templates.keys() & target["subscriptions"]]
    if strangers := [name for name in ports if name not in sonic]:
        raise ValueError(f"no target with SONiC's subscriptions is named {strangers[0]}; name it by its hostname")
    # Copies are numbered, since gnmic reads its keys in lower case and a hostname need not be.
    for number, switch in enumerate(sonic, 1):
        if not ports.get(switch):
            raise ValueError(f"the target {switch} has no ports; give the config_db.json with that hostname")
        names = targets[switch]["subscriptions"]
        for name in filter(templates.__contains__, names):
            paths = [path.replace(PORT, port) for port in ports[switch] for path in templates[name]["paths"]]
            subscriptions[f"{name}-{number}"] = templates[name] | {"paths": paths}
        targets[switch] = targets[switch] | {
            "subscriptions": [f"{name}-{number}" if name in templates else name for name in names]
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="gnmic.yaml, with your targets")
    parser.add_argument("switches", type=Path, nargs="+", help="each switch's config_db.json")
    arguments = parser.parse_args()
    try:
        config = yaml.safe_load(arguments.config.read_bytes())
        if not (isinstance(config, dict) and config.get("targets") and config.get("subscriptions")):
            raise ValueError(f"{arguments.config}: expected gnmic's config, with targets and subscriptions")
        fill_in(config, dict(map(read_switch, arguments.switches)))
    except (OSError, ValueError, yaml.YAMLError) as error:
        parser.error(str(error))
    print(yaml.safe_dump(config, sort_keys=False), end="")


if __name__ == "__main__":
    main()
