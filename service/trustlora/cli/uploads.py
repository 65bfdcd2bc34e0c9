"""The hint that tells a user how to upload an adapter's folder to a running service."""

import re
import shlex
from pathlib import Path

from trustlora.settings import Settings


def upload_name(folder: Path) -> str:
    """A name for the adapter in `folder`: the folder's own, as far as an adapter's name allows."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.resolve().name).lstrip("_.-")[:64] or "adapter"


def describe_upload(folder: Path) -> str:
    """The curl command that uploads the adapter, with a warning if it is over the default limit."""
    from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE

    config, weights = (
        shlex.quote(f'{part}=@"{folder / file}"')
        for part, file in (("config", CONFIG_FILE), ("weights", WEIGHTS_FILE))
    )
    address = f"127.0.0.1:8000/v1/adapters/{upload_name(folder)}"
    text = f"Upload it with: curl -X PUT -F {config} -F {weights} {address}"
    if (size := (folder / WEIGHTS_FILE).stat().st_size) > Settings.model_fields[
        "max_adapter_bytes"
    ].default:
        text += f"\nAt {size / 2**20:,.0f} MiB, it needs a higher --max-adapter-bytes."
    return text
