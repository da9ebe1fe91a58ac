"""`tailrace check`: probes any server for tool call and streaming faults."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option


def check(
    base_url: Annotated[str, Argument(help="The server, such as http://127.0.0.1:8000/v1. Nothing else is contacted.")],
    quick: Annotated[bool, Option("--quick", help="Send fewer requests and test fewer truncation points.")] = False,
    model: Annotated[str | None, Option(help="The model to test, if the server has several.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="TAILRACE_CHECK_KEY", help="The server's API key. It is never printed.")
    ] = None,
    api: Annotated[
        Literal["chat", "responses", "messages"] | None,
        Option(help="The API to test. The default is chat, or the API of --request."),
    ] = None,
    request: Annotated[
        Path | None, Option(metavar="FILE", help="Test this request body or record instead of the built-in requests.")
    ] = None,
    max_wait: Annotated[
        int, Option(metavar="SECONDS", min=0, help="Maximum time to retry one request while the server returns 429.")
    ] = 300,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", dir_okay=False, writable=True, help="Also write a JSON report.")
    ] = None,
) -> None:
    """Test any server's tool calls for self-consistency. Exits 0 on success, 1 on failures, 2 if inconclusive."""
    from rich.console import Console

    from tailrace.check.client import CheckClient
    from tailrace.check.custom_request import load_custom_request
    from tailrace.check.progress import show_progress
    from tailrace.check.report import escape_unprintable, print_report, serialize_report
    from tailrace.check.run import run_check
    from tailrace.check.transport import CheckAbortedError, RateLimitPolicy

    try:
        if json_file and not json_file.parent.is_dir():
            raise CheckAbortedError(f"--json: directory {json_file.parent} does not exist")
        custom_request = load_custom_request(request, api) if request else None
        with show_progress() as display:
            for note in custom_request.notes if custom_request else ():
                display.print_line(note)
            client = CheckClient(
                base_url,
                custom_request.api if custom_request else api or "chat",
                model,
                api_key,
                suggested_model=custom_request.model if custom_request else "",
                retry_policy=RateLimitPolicy(max_wait, display.wait_for_retry),
            )
            report = run_check(
                client,
                quick=quick,
                custom_request=custom_request.request if custom_request else None,
                progress=display.update_progress,
            )
        print_report(report, Console())
        if json_file:
            json_file.write_text(json.dumps(serialize_report(report), indent=2) + "\n", encoding="utf-8")
    except (CheckAbortedError, OSError) as error:
        print("tailrace:", escape_unprintable(str(error)), file=sys.stderr)
        raise Exit(2) from None
    raise Exit(report.exit_status)
