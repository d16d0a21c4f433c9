"""`readers.py FORMAT FILE` opens an export with a third-party reader, and prints what it saw as JSON.

Every format gives `self` and `total`, which map functions to their samples. Some formats give more fields.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path


def try_command(*command):
    return subprocess.run(command, check=False, capture_output=True)


def run_command(*command):
    ran = try_command(*command)
    assert ran.returncode == 0, ran
    return ran.stdout.decode()


def count_samples(stacks):
    """Returns `self` and `total` for pairs of a stack, outermost frame first, and its number of samples."""
    own, total = Counter(), Counter()
    for stack, samples in stacks:
        own[stack[-1]] += samples
        total.update(dict.fromkeys(stack, samples))
    return {"self": own, "total": total}


def read_pprof(path, *options):
    every = ["-nodefraction=0", "-nodecount=100000", "-sample_index=0"]
    text = run_command("go", "tool", "pprof", "-top", *every, *options, path)
    own, total = Counter(), Counter()
    rows = re.split(r"\n *(\d+)[mn]?s? +\S+% +\S+% +(\d+)[mn]?s? +\S+%  ", text.rstrip("\n"))
    for flat, cumulative, name in zip(rows[1::3], rows[2::3], rows[3::3]):
        name = re.sub(r" \((partial-)?inline\)$", "", name)
        own[name] += int(flat)
        total[name] += int(cumulative)
    return {"self": own, "total": total, "heading": rows[0]}


def read_folded(path):
    """Opens the file in speedscope, in Chromium, and reads what speedscope exports in its own format."""
    from playwright.sync_api import sync_playwright

    page_path = Path(shutil.which("speedscope")).resolve().parents[1] / "dist/release/index.html"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(120_000)
        page.goto(page_path.as_uri())
        page.set_input_files("#file", path)
        page.get_by_text("Sandwich").wait_for()
        with page.expect_download() as download:
            page.get_by_text("Export").click()
        saved = json.loads(Path(download.value.path()).read_text())
    stacks, stack, before = [], [], 0
    for event in saved["profiles"][0]["events"]:
        if event["at"] > before:
            stacks.append((stack[:], event["at"] - before))
        before = event["at"]
        if event["type"] == "O":
            stack.append(saved["shared"]["frames"][event["frame"]]["name"])
        else:
            stack.pop()
    return count_samples((stack[1:], n) for stack, n in stacks) | {
        "threads": sorted({s[0] for s, _ in stacks})
    }


def read_firefox(path):
    os.environ["PROFILER_CLI_NO_SYMBOLICATE"] = "1"

    def ask(*words):
        return json.loads(run_command("profiler-cli", *words, "--session", "test", "--json"))

    # `load` gives its daemon only half a second to start, which is too little on a busy machine.
    loaded = try_command("profiler-cli", "load", "--session", "test", path)
    try:
        deadline = time.monotonic() + 60
        while loaded.returncode and try_command("profiler-cli", "status", "--session", "test").returncode:
            assert b"did not become ready" in loaded.stderr and time.monotonic() < deadline, loaded
        threads, own, total = ask("thread", "list")["threads"], Counter(), Counter()
        for thread in threads:
            for function in ask("thread", "functions", "--limit", "0", "--thread", thread["threadHandle"])[
                "functions"
            ]:
                own[function["name"]] += function["selfSamples"]
                total[function["name"]] += function["totalSamples"]
        markers = ask("profile", "markers", "--limit", "100000")["markers"]
        windows = [marker for marker in markers if marker["markerType"] == "Window"]
        return {
            "self": own,
            "total": total,
            "threads": [thread["name"] for thread in threads],
            "cpu_ms": sum(thread["cpuMs"] for thread in threads),
            "slices": [{"name": marker["name"], "ns": round(marker["duration"] * 1e6)} for marker in markers],
            "first_window": json.dumps(ask("marker", "info", windows[0]["handle"])),
        }
    finally:
        try_command("profiler-cli", "stop", "test")


def read_perfetto(path):
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

    trace = Trace.FromString(Path(path).read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "it has fields that Perfetto does not know"
    assert trace.packet[0].trace_packet_defaults.perf_sample_defaults.timebase.name == "samples"
    tracks, interned, stacks = {}, defaultdict(dict), []
    for packet in trace.packet:
        if packet.HasField("track_descriptor"):
            track = tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            assert not track.parent_uuid or track.parent_uuid in tracks
        for field, entries in packet.interned_data.ListFields():
            interned[field.name].update((entry.iid, entry) for entry in entries)
        if packet.HasField("perf_sample"):
            assert packet.perf_sample.tid in {track.thread.tid for track in tracks.values()}
            frames = [
                interned["frames"][n]
                for n in interned["callstacks"][packet.perf_sample.callstack_iid].frame_ids
            ]
            for frame in frames:
                assert interned["mappings"][frame.mapping_id].path_string_ids[0] in interned["mapping_paths"]
            stacks.append(([interned["function_names"][f.function_name_id].str.decode() for f in frames], 1))

    # Perfetto sorts by time, and an end closes the latest slice of its track.
    slices, begun, points = [], defaultdict(list), defaultdict(list)
    for packet in sorted(trace.packet, key=lambda packet: packet.timestamp):
        event = packet.track_event
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            begun[event.track_uuid].append(packet)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            path = "/".join(outer.track_event.name for outer in begun[event.track_uuid])
            first = begun[event.track_uuid].pop()
            notes = {
                note.name: note.string_value or note.uint_value
                for note in first.track_event.debug_annotations
            }
            slices.append({"name": path, "ns": packet.timestamp - first.timestamp, "notes": notes})
        elif event.type == TrackEvent.TYPE_COUNTER:
            points[event.track_uuid].append((packet.timestamp, event.double_counter_value))
    assert not any(begun.values())
    # A counter track holds rates, so the area under it is the counter's total.
    areas = Counter()
    for uuid, line in points.items():
        areas[tracks[uuid].name] += sum(
            rate * (end - start) / 1e9 for (start, rate), (end, _) in zip(line, line[1:])
        )
    threads = [track.thread.thread_name for track in tracks.values() if track.HasField("thread")]
    return count_samples(stacks) | {"slices": slices, "threads": threads, "areas": areas}


def read_csv(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    samples = {"self": Counter(), "total": Counter()}
    for row in rows:
        if row["kind"] == "function":
            name = row["name"]
            if name == "[unknown]" and row["where"] != name:
                name = f"[unknown in {row['where']}]"
            samples[row["measure"]][name] += int(row["value"])
    return samples | {"rows": rows}


def read_json(path):
    def name(function):
        has_only_module = function["name"] == "[unknown]" != function["module"]
        return f"[unknown in {function['module']}]" if has_only_module else function["name"]

    report = json.loads(Path(path).read_text())
    stacks = [
        ([name(window["functions"][place]) for place in reversed(stack["frames"])], stack["samples"])
        for window in report["windows"]
        for stack in window.pop("stacks")
    ]
    return count_samples(stacks) | {"report": report}


print(json.dumps(globals()[f"read_{sys.argv[1]}"](*sys.argv[2:])))
