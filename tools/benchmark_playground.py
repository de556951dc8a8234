#!/usr/bin/env python3
"""Measure the playground's latency, and its memory under twenty concurrent clients. It needs Linux."""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import httpx
from playwright.sync_api import sync_playwright

CLIENT_COUNT = 20
REPEAT_COUNT = 9
CLICK_SCRIPT = """async () => {
  const grid = document.getElementById("grid");
  const startTime = performance.now();
  const gridUpdated = new Promise((resolve) => new MutationObserver(resolve).observe(grid, { childList: true }));
  document.getElementById("generate").click();
  await gridUpdated;
  await Promise.all([...grid.querySelectorAll("img")].map((image) => image.decode()));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - startTime;
}"""


def measure_server(client: httpx.Client, caption: str, process_id: int) -> dict[str, object]:
    def measure_request(endpoint: str, seed: int) -> float:
        start_time = time.perf_counter()
        body = {"caption": caption, "other_caption": caption, "seed": seed}
        client.post(f"/api/{endpoint}", json=body).raise_for_status()
        return round(time.perf_counter() - start_time, 3)

    def measure_gigabytes_after_load() -> float:
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            list(clients.map(measure_request, ["draw", "explain"] * 50, range(100)))
        status = Path(f"/proc/{process_id}/status").read_text()
        resident_kibibytes = int(status.partition("VmRSS:")[2].split()[0])
        return round(resident_kibibytes * 1024 / 1e9, 3)

    result: dict[str, object] = {"first_draw_seconds": measure_request("draw", 0)}
    for endpoint in ("draw", "explain", "blend"):
        latencies = [measure_request(endpoint, seed) for seed in range(REPEAT_COUNT)]
        result[f"{endpoint}_seconds"] = statistics.median(latencies)
    result["gigabytes_after_each_100_requests"] = [measure_gigabytes_after_load() for _ in range(3)]
    return result


def measure_click_seconds(url: str, caption: str) -> float:
    """Return the median time in Chromium from the click until the new images are decoded and painted."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("MLTGAN_CHROMIUM") or shutil.which("chromium")
        )
        page = browser.new_page()
        page.goto(url, wait_until="networkidle")
        page.fill("#caption", caption)
        latencies = []
        for _ in range(REPEAT_COUNT):
            latencies.append(page.evaluate(CLICK_SCRIPT) / 1000)
            page.wait_for_timeout(1000)  # The request for the attention maps follows each click.
        return round(statistics.median(latencies), 3)


def read_server_url(stderr: IO[str]) -> str:
    """Return the first URL that the server logs, or exit with its messages if it ends first."""
    lines = []
    for line in stderr:
        if match := re.search(r"http://\S+", line):
            return match[0]
        lines.append(line)
    sys.exit("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="bundled", help="a run or a model file")
    parser.add_argument("--caption", default="a small yellow bird with black wings")
    args = parser.parse_args()
    command = [sys.executable, "-m", "mltgan", "serve", "--model", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        url = read_server_url(server.stderr)
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                result = measure_server(client, args.caption, server.pid)
            print(json.dumps(result | {"click_seconds": measure_click_seconds(url, args.caption)}))
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
