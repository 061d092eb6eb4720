"""An instance's container starts here: it fetches the run's secrets, then becomes `prefect-hetero`.

    python -m prefect_hetero.clusters.ec2.boot REGION PARAMETER ARGUMENT...

User data can be read by any process on the instance and by whoever may describe it, so secrets
travel in an encrypted parameter of Systems Manager. It holds JSON: `version`, `files` and `env`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

VERSION = 1
# A placeholder, in the arguments, for the folder that the files are written to.
FOLDER = "@secrets"


def main(region: str, parameter: str, *arguments: str) -> None:
    try:
        config = Config(retries={"mode": "standard", "max_attempts": 8})
        ssm = botocore.session.get_session().create_client("ssm", region, config=config)
        secrets = json.loads(
            ssm.get_parameter(Name=parameter, WithDecryption=True)["Parameter"]["Value"]
        )
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"Error: The instance profile must allow ssm:GetParameter on {parameter}. {error}")
    if secrets["version"] != VERSION:
        sys.exit("Error: The image and the flow must have the same version of prefect-hetero.")
    folder = tempfile.mkdtemp(prefix="hetero-")
    for name, text in secrets["files"].items():
        Path(folder, name).write_text(text)
    words = [folder + w.removeprefix(FOLDER) if w.startswith(FOLDER) else w for w in arguments]
    command = [sys.executable, "-m", "prefect_hetero", *words]
    os.execve(sys.executable, command, os.environ | secrets["env"])


if __name__ == "__main__":
    main(*sys.argv[1:])
